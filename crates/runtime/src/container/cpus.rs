//! Which CPUs each sandbox runs on. A set of CPUs, unlike a quota, is what `nproc` and thread pools see,
//! and it never throttles.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

#[derive(Debug)]
pub(crate) struct CpuPool {
    cpus: Vec<u32>,
    assigned: Mutex<Assigned>,
}

#[derive(Debug, Default)]
struct Assigned {
    sandboxes: HashMap<String, Vec<u32>>,
    load: HashMap<u32, usize>,
}

impl Assigned {
    fn release(&mut self, name: &str) -> Vec<u32> {
        let cpus = self.sandboxes.remove(name).unwrap_or_default();
        cpus.iter().for_each(|cpu| *self.load.entry(*cpu).or_default() -= 1);
        cpus
    }
}

impl CpuPool {
    pub(crate) fn new(cpus: Vec<u32>) -> Self {
        Self { cpus, assigned: Mutex::default() }
    }

    pub(crate) fn count(&self) -> u32 {
        self.cpus.len() as u32
    }

    /// Keeps the CPUs that the sandbox has, and adds those with the fewest sandboxes.
    pub(crate) fn assign(&self, name: &str, count: u32) -> Vec<u32> {
        let mut assigned = self.assigned.lock().unwrap_or_else(PoisonError::into_inner);
        let before = assigned.release(name);
        let mut cpus = self.cpus.clone();
        cpus.sort_by_key(|cpu| (!before.contains(cpu), assigned.load.get(cpu).copied().unwrap_or(0)));
        cpus.truncate(count as usize);
        cpus.iter().for_each(|cpu| *assigned.load.entry(*cpu).or_default() += 1);
        assigned.sandboxes.insert(name.into(), cpus.clone());
        cpus
    }

    pub(crate) fn release(&self, name: &str) {
        self.assigned.lock().unwrap_or_else(PoisonError::into_inner).release(name);
    }
}

/// Parses the kernel's `0-3,8` form.
pub(crate) fn parse_list(list: &str) -> anyhow::Result<Vec<u32>> {
    let mut cpus = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<u32>()?..=last.parse()?);
    }
    Ok(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sandboxes_spread_out_and_keep_their_cpus_when_resized() {
        let pool = CpuPool::new(parse_list("0-2,8\n").unwrap());
        assert_eq!(pool.assign("a", 2), [0, 1]);
        assert_eq!(pool.assign("b", 1), [2]);
        assert_eq!(pool.assign("b", 2), [2, 8]);
        pool.release("a");
        assert_eq!(pool.assign("b", 1), [2]);
        assert_eq!(pool.assign("c", 3), [0, 1, 8]);
    }
}
