//! What a running build has to say.

use std::collections::VecDeque;

use jiff::Timestamp;
use tokio::sync::watch;

use crate::Error;
use crate::model::{BuildState, LogLine};

/// Of the output of commands. What the build itself says is always kept.
const MOST_BYTES: usize = 2 << 20;
const LONGEST_LINE: usize = 2000;
/// What keeping a line costs besides its text.
const OVERHEAD: usize = 64;
/// This much of a failed step's output goes into its error.
const LAST_LINES: usize = 20;

#[derive(Debug, Default)]
pub(super) struct Log(watch::Sender<State>);

#[derive(Debug, Default)]
struct State {
    lines: Vec<LogLine>,
    bytes: usize,
    /// Its name and its text.
    step: (String, String),
    partial: Vec<u8>,
    last: VecDeque<String>,
}

impl State {
    fn push(&mut self, text: String) {
        self.lines.push(LogLine { at: Timestamp::now(), step: self.step.0.clone(), text });
    }

    fn end_line(&mut self) {
        let line = String::from_utf8_lossy(&std::mem::take(&mut self.partial)).trim_end().to_owned();
        if line.is_empty() {
            return;
        }
        if self.last.len() == LAST_LINES {
            self.last.pop_front();
        }
        self.last.push_back(line.clone());
        let before = self.bytes;
        self.bytes += line.len() + OVERHEAD;
        if before <= MOST_BYTES {
            self.push(if self.bytes <= MOST_BYTES { line } else { "(further output is not kept)".into() });
        }
    }
}

impl Log {
    pub(super) fn begin(&self, name: &str, text: &str) {
        self.0.send_modify(|state| {
            state.end_line();
            state.last.clear();
            state.step = (name.into(), text.into());
            state.push(format!("[{name}] {text}"));
        });
    }

    pub(super) fn say(&self, text: impl Into<String>) {
        self.0.send_modify(|state| {
            state.end_line();
            state.push(text.into());
        });
    }

    pub(super) fn output(&self, data: &[u8]) {
        self.0.send_modify(|state| {
            for byte in data {
                let is_end = matches!(byte, b'\n' | b'\r');
                state.partial.extend((!is_end).then_some(byte));
                if is_end || state.partial.len() >= LONGEST_LINE {
                    state.end_line();
                }
            }
        });
    }

    /// Names the step, and shows its last output.
    pub(super) fn fail(&self, error: &Error) -> BuildState {
        self.0.send_modify(State::end_line);
        let State { step: (name, text), last, .. } = &*self.0.borrow();
        let place = if name.is_empty() { String::new() } else { format!("[{name}] {text}: ") };
        let output: String = last.iter().map(|line| format!("\n  {line}")).collect();
        BuildState::Failed {
            step: Some(name.clone()).filter(|name| !name.is_empty()),
            message: format!("{place}{error}{output}"),
        }
    }

    pub(super) fn since(&self, offset: usize) -> Vec<LogLine> {
        self.0.borrow().lines.get(offset..).unwrap_or_default().into()
    }

    pub(super) async fn grown_past(&self, offset: usize) {
        drop(self.0.subscribe().wait_for(|state| state.lines.len() > offset).await);
    }
}
