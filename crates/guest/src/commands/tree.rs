//! Signals for all that descends from a process.

use std::collections::{HashMap, HashSet};
use std::fs;

use rustix::process::{Pid, Signal, kill_process};

/// A bound on the search, in case something outside the tree keeps continuing it.
const ROUNDS: usize = 64;

pub(super) fn signal_descendants(root: Pid, signal: Signal) {
    let mut found = HashSet::new();
    if signal == Signal::KILL {
        // Killing makes room for the survivors to fork, so the tree is stopped until it no longer grows.
        for _ in 0..ROUNDS {
            let new: Vec<_> = descendants(root).into_iter().filter(|&pid| found.insert(pid)).collect();
            if new.is_empty() {
                break;
            }
            send(new, Signal::STOP);
        }
    }
    send(descendants(root), signal);
}

fn send(pids: Vec<Pid>, signal: Signal) {
    for pid in pids {
        // It fails only for a process that has ended.
        let _ = kill_process(pid, signal);
    }
}

fn descendants(root: Pid) -> Vec<Pid> {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(parse_pid)
            && let Ok(stat) = fs::read(entry.path().join("stat"))
            && let Some(parent) = parent_in(&String::from_utf8_lossy(&stat))
        {
            children.entry(parent).or_default().push(pid);
        }
    }
    let mut found = Vec::new();
    let mut pending = vec![root];
    while let Some(parent) = pending.pop() {
        let generation = children.remove(&parent).unwrap_or_default();
        found.extend(&generation);
        pending.extend(generation);
    }
    found
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok()?)
}

/// The line reads `pid (name) state parent ...`, and the name may hold anything.
fn parent_in(stat: &str) -> Option<Pid> {
    parse_pid(stat.rsplit_once(')')?.1.split_whitespace().nth(1)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn process_name_cannot_fake_a_parent() {
        assert_eq!(parent_in("12 (a) S 1 (b) R 34 12 12"), Pid::from_raw(34));
    }
}
