//! The tools that run a command and page through its output.

use std::time::Duration;

use futures_util::TryStreamExt;
use hibernal_engine::model::Outcome;
use hibernal_engine::protocol::{Env, ExitReason, Selector, Until};
use hibernal_engine::{Attachment, NewCommand, OPERATION_VARIABLE, Output, Retry, Right, Transcript};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use super::tools::{Effect, PAGE, Tool, Visit};
use crate::refusal::{Refusal, Result};

/// Many clients give a call up after a minute.
const USUAL_WAIT: u32 = 50;
const LONGEST_WAIT: u32 = 3600;
/// Of long output, the end matters more.
const HEAD: usize = PAGE / 4;
const TAIL: usize = PAGE - HEAD;

fn patience(seconds: u32) -> Result<Duration> {
    let too_long = || Refusal::invalid(format!("wait_seconds is at most {LONGEST_WAIT}"));
    (seconds <= LONGEST_WAIT).then(|| Duration::from_secs(seconds.into())).ok_or_else(too_long)
}

/// The two ends of some output.
#[derive(Default)]
struct Excerpt {
    head: Transcript,
    tail: Vec<u8>,
    end: u64,
}

impl Excerpt {
    fn take(&mut self, output: Output) {
        match output {
            Output::Data { data, .. } => {
                let room = if self.head.end() == self.end { HEAD - self.head.data.len() } else { 0 };
                let (first, rest) = data.split_at(room.min(data.len()));
                self.head.data.extend(first);
                self.tail.extend(rest);
                self.tail.drain(..self.tail.len().saturating_sub(TAIL));
                self.end = self.end.saturating_add(data.len() as u64);
            }
            Output::Lost { length, .. } => {
                (self.tail, self.end) = (Vec::new(), self.end.saturating_add(length))
            }
            Output::Exited(exit) => self.head.outcome = Some(Outcome::Ended(exit)),
            Output::Interrupted(at) => self.head.outcome = Some(Outcome::Interrupted { at }),
        }
    }

    /// With the offset at which it ends.
    fn text(self, id: &str) -> (String, u64) {
        let Self { mut head, tail, end } = self;
        let mut tail = Transcript { start: end - tail.len() as u64, data: tail, outcome: head.outcome };
        let mut text = String::new();
        if head.end() == tail.start {
            tail = Transcript { start: head.start, data: [head.data, tail.data].concat(), ..tail };
        } else {
            head.cut_at(HEAD);
            let skipped = tail.data.iter().take(3).take_while(|byte| *byte & 0xc0 == 0x80).count();
            tail.data.drain(..skipped);
            tail.start += skipped as u64;
            let (first, from, cut) =
                (String::from_utf8_lossy(&head.data), head.end(), tail.start - head.end());
            text = format!(
                "{first}\n[{cut} bytes cut. For them, call output with command=\"{id}\", offset={from}]\n"
            );
        }
        if tail.outcome.is_none() {
            tail.cut_at(PAGE);
        }
        (text + &String::from_utf8_lossy(&tail.data), tail.end())
    }
}

fn ending(outcome: Outcome) -> String {
    let Outcome::Ended(exit) = outcome else {
        return "[The workspace stopped before the command ended. It may have done part of its work]".into();
    };
    let why = match exit.reason {
        ExitReason::OutOfMemory => ": the workspace ran out of memory",
        ExitReason::TimedOut => ": it ran out of time",
        ExitReason::Exited | ExitReason::Signaled => "",
    };
    format!("[Exit code {}{why}]", exit.status.shell_code())
}

fn with_footer(text: String, footer: &str) -> String {
    let gap = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    text + gap + footer
}

/// Follows a command until it ends, or for so long.
async fn watch(
    Attachment { id, pid, mut output, .. }: Attachment,
    from: u64,
    wait: Duration,
) -> Result<String> {
    let mut excerpt =
        Excerpt { head: Transcript { start: from, ..Default::default() }, end: from, tail: Vec::new() };
    let follow = async {
        while let Some(next) = output.try_next().await? {
            excerpt.take(next);
        }
        hibernal_engine::Result::Ok(())
    };
    let trouble = tokio::time::timeout(wait, follow).await.ok().and_then(|followed| followed.err());
    let (outcome, (text, end)) = (excerpt.head.outcome, excerpt.text(&id));
    let more = format!("call output with command=\"{id}\", offset={end}");
    match (trouble, outcome) {
        (Some(error), _) => {
            let footer =
                format!("[Lost sight of the command: {}. To learn how it went, {more}]", error.message);
            Err(Refusal { message: with_footer(text, &footer), ..error.into() })
        }
        (None, Some(outcome)) => Ok(with_footer(text, &ending(outcome))),
        (None, None) => Ok(with_footer(
            text,
            &format!("[Still running. For more, {more}. To stop it, run: kill -- -{pid}]"),
        )),
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Run {
    workspace: String,
    /// For bash, or sh where there is none.
    command: String,
    /// The directory to run in.
    cwd: Option<String>,
    /// Such as "root". By default, the workspace's user.
    user: Option<String>,
    /// How long to wait for it to end; 50 by default. Give 1 or 2 for a server.
    wait_seconds: Option<u32>,
    /// For a step that must not happen twice, such as a push or a payment: any name for it. A second call
    /// with the same key gives the first one's result and runs nothing, even after a crash.
    key: Option<String>,
}

impl Tool for Run {
    const NAME: &str = "run";
    const DESCRIPTION: &str = "Run a shell command, and get its output and exit code. Each call has a new shell \
        and no input. A command that outlasts the wait is not stopped: it goes on in the background, and the \
        result says how to follow it. Long output is cut in the middle, and can be paged with the output tool.";
    const EFFECT: Effect = Effect::Changes;

    async fn call(self, visit: &mut Visit) -> Result<String> {
        let wait = patience(self.wait_seconds.unwrap_or(USUAL_WAIT))?;
        let command = NewCommand {
            argv: vec!["/bin/bash".into(), "-c".into(), self.command],
            takes_any_shell: true,
            env: Env::from_iter(self.key.map(|key| (OPERATION_VARIABLE.into(), key))),
            cwd: self.cwd,
            user: self.user,
            ..NewCommand::default()
        };
        let attachment = visit.enter(&self.workspace, Right::Use).await?.start(command, Until::Exit).await?;
        let note = match attachment.retry {
            None => String::new(),
            Some(Retry::RolledBack) => format!("[Note: {}]\n", Retry::ROLLED_BACK),
            Some(_) => "[Not run again: this is from the earlier call with that key]\n".into(),
        };
        Ok(note + &watch(attachment, 0, wait).await?)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ReadOutput {
    workspace: String,
    /// The id that run gave.
    command: String,
    /// In bytes.
    #[serde(default)]
    offset: u64,
    /// Waits this long for the command to end, and then gives the two ends of what it wrote, as run does.
    #[serde(default)]
    wait_seconds: u32,
}

impl Tool for ReadOutput {
    const NAME: &str = "output";
    const DESCRIPTION: &str = "Read a page of a command's output from an offset, or wait for one that still runs. \
        About the last 256 KiB are kept; send longer output to a file.";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, visit: &mut Visit) -> Result<String> {
        let Self { workspace, command: id, offset, wait_seconds } = self;
        let (wait, sandbox) = (patience(wait_seconds)?, visit.enter(&workspace, Right::Use).await?);
        if !wait.is_zero() {
            return watch(sandbox.attach(Selector::Id(id), Some(offset), Until::Exit).await?, offset, wait)
                .await;
        }
        let mut page = sandbox.transcript(&id, offset).await?;
        let (lost, left) = (page.start.saturating_sub(offset), page.data.len().saturating_sub(PAGE));
        if left > 0 {
            page.cut_at(PAGE);
        }
        let footer = match page.outcome {
            _ if left > 0 => format!("[For {left} more bytes, give offset={}]", page.end()),
            Some(outcome) => ending(outcome),
            None => format!("[Still running. For more, give offset={}]", page.end()),
        };
        let header = if lost > 0 { format!("[{lost} bytes are no longer kept]\n") } else { String::new() };
        Ok(with_footer(header + &String::from_utf8_lossy(&page.data), &footer))
    }
}

#[cfg(test)]
mod tests {
    use hibernal_engine::protocol::frame::Stream;

    use super::*;

    fn excerpt(text: &str, chunk: usize) -> (String, u64) {
        let mut excerpt = Excerpt::default();
        for data in text.as_bytes().chunks(chunk) {
            excerpt.take(Output::Data { stream: Stream::Main, offset: 0, data: data.to_vec().into() });
        }
        excerpt.text("c")
    }

    #[test]
    fn output_is_cut_between_characters_and_only_when_it_must_be() {
        for chunk in [1, 1000, 100_000] {
            let fits = "語".repeat(PAGE / 3);
            assert_eq!(excerpt(&fits, chunk), (fits.clone(), fits.len() as u64));
            let (text, end) = excerpt(&format!("{fits}{fits}ab"), chunk);
            let [head, note, tail] = text.lines().collect::<Vec<_>>()[..] else { panic!("{text}") };
            let cut = end as usize - head.len() - tail.len();
            assert_eq!(
                note,
                format!("[{cut} bytes cut. For them, call output with command=\"c\", offset={}]", head.len())
            );
            assert!(
                !text.contains('\u{fffd}') && tail.ends_with("語ab") && end as usize == 2 * fits.len() + 2
            );
        }
    }
}
