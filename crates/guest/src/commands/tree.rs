//! Signals for all that descends from a process.

use std::collections::{HashMap, HashSet};
use std::fs;

use rustix::process::{Pid, Signal, kill_process};

/// A bound on the search, in case something outside the tree keeps continuing it.
const ROUNDS: usize = 64;

/// How to tell what a command has started.
#[derive(Clone, Copy)]
pub(crate) enum Root {
    Shepherd(Pid),
    /// For a command that has lost its shepherd. It misses daemons that have left both session and parent.
    Session(Pid),
}

pub(super) fn signal_descendants(root: Root, signal: Signal) {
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

pub(crate) fn send(pids: impl IntoIterator<Item = Pid>, signal: Signal) {
    for pid in pids {
        // It fails only for a process that has ended.
        let _ = kill_process(pid, signal);
    }
}

/// Parents come first. A shell that saw its child die before its own signal came would go on to its next command.
pub(crate) fn descendants(root: Root) -> Vec<Pid> {
    let (mut children, mut found) = (HashMap::<Pid, Vec<Pid>>::new(), HashSet::new());
    let mut parents = HashMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(parse_pid)
            && let Ok(stat) = fs::read(entry.path().join("stat"))
            && let Some((parent, session)) = lineage(&String::from_utf8_lossy(&stat))
        {
            children.entry(parent).or_default().push(pid);
            parents.insert(pid, parent);
            match root {
                Root::Shepherd(shepherd) => found.extend((parent == shepherd).then_some(pid)),
                Root::Session(leader) => found.extend((session == leader).then_some(pid)),
            }
        }
    }
    let mut all: Vec<_> = found.iter().copied().filter(|pid| !found.contains(&parents[pid])).collect();
    let mut done = 0;
    while let Some(parent) = all.get(done) {
        let generation = children.remove(parent).unwrap_or_default();
        all.extend(generation);
        done += 1;
    }
    all
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok()?)
}

/// The line reads `pid (name) state parent group session ...`, and the name may hold anything.
fn lineage(stat: &str) -> Option<(Pid, Pid)> {
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    parse_pid(fields.nth(1)?).zip(parse_pid(fields.nth(1)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn process_name_cannot_fake_a_parent() {
        assert_eq!(lineage("12 (a) S 1 (b) R 34 12 56"), Pid::from_raw(34).zip(Pid::from_raw(56)));
    }
}
