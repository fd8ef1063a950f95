//! A command's output as execd's events: one for each line.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use axum::extract::FromRequestParts;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, USER_AGENT};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hibernal_engine::model::Outcome;
use hibernal_engine::protocol::frame::Stream;
use hibernal_engine::protocol::{Exit, ExitReason};
use hibernal_engine::{Attachment, Output, Retry};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::body::{kept_alive, streamed};
use crate::extract::header;

pub(super) const EVENT_STREAM: &str = "text/event-stream";
const PING: Duration = Duration::from_secs(3);
/// A longer line comes as several.
const MAX_LINE: usize = 8 << 20;

/// `rest` is further members of the object, each after a comma.
fn put(events: &mut String, kind: &str, rest: std::fmt::Arguments<'_>) {
    let now = Timestamp::now().as_millisecond();
    events.push_str(&format!("data: {{\"type\":\"{kind}\",\"timestamp\":{now}{rest}}}\n\n"));
}

fn put_text(events: &mut String, kind: &str, text: &str) {
    put(events, kind, format_args!(",\"text\":{}", Value::from(text)));
}

/// Python's clients would take these three for ends of lines.
fn finish(mut events: String) -> Bytes {
    for (letter, escape) in [('\u{85}', r"\u0085"), ('\u{2028}', r"\u2028"), ('\u{2029}', r"\u2029")] {
        if events.contains(letter) {
            events = events.replace(letter, escape);
        }
    }
    events.into()
}

/// With why, unless it has succeeded.
pub(super) fn exit_code(outcome: Outcome) -> (i32, Option<String>) {
    let Outcome::Ended(Exit { status, reason, .. }) = outcome else {
        return (-1, Some("the sandbox stopped before the command ended".into()));
    };
    match (reason, status.shell_code()) {
        (ExitReason::TimedOut, _) => (-1, Some("the command ran out of time".into())),
        (ExitReason::OutOfMemory, _) => (-1, Some("the sandbox ran out of memory".into())),
        (_, code) => (code.into(), (code != 0).then(|| format!("exit status {code}"))),
    }
}

/// OpenSandbox has changed whether a line keeps its end, and only its version tells what a client expects.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Ends {
    #[default]
    Removed,
    Kept,
}

impl<S: Sync> FromRequestParts<S> for Ends {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let version =
            header(&parts.headers, USER_AGENT).and_then(|it| it.strip_prefix("OpenSandbox-Python-SDK/"));
        let numbers = version.unwrap_or_default().split('.').map_while(|it| it.parse::<u32>().ok());
        Ok(if numbers.ge([1, 3]) { Self::Kept } else { Self::Removed })
    }
}

#[derive(Default)]
struct Lines {
    ends: Ends,
    begun: Vec<u8>,
    follows_return: bool,
}

impl Lines {
    /// LF, CR and CRLF each end a line. Where ends are removed, an empty line is sent as a line feed.
    fn take(&mut self, data: &[u8], mut emit: impl FnMut(&str)) {
        let is_end = |byte: &u8| b"\r\n".contains(byte);
        for part in data.split_inclusive(is_end) {
            let followed_return = std::mem::replace(&mut self.follows_return, part.ends_with(b"\r"));
            match part.split_last() {
                Some((end, _)) if is_end(end) && self.ends == Ends::Kept => {
                    self.begun.extend(part);
                    self.flush(&mut emit);
                }
                Some((b'\n', [])) if followed_return => {}
                Some((end, [])) if is_end(end) && self.begun.is_empty() => emit("\n"),
                Some((end, text)) if is_end(end) => {
                    self.begun.extend(text);
                    self.flush(&mut emit);
                }
                _ => {
                    // The cut is made where a character begins, if one does.
                    let start = part.iter().take(4).position(|byte| byte & 0xc0 != 0x80).unwrap_or(0);
                    self.begun.extend(&part[..start]);
                    if self.begun.len() >= MAX_LINE {
                        self.flush(&mut emit);
                    }
                    self.begun.extend(&part[start..]);
                }
            }
        }
    }

    fn flush(&mut self, mut emit: impl FnMut(&str)) {
        if !self.begun.is_empty() {
            emit(&String::from_utf8_lossy(&std::mem::take(&mut self.begun)));
        }
    }
}

struct Teller {
    stdout: Lines,
    stderr: Lines,
    started: Instant,
}

impl Teller {
    fn tell(&mut self, output: hibernal_engine::Result<Output>) -> Bytes {
        let mut events = String::new();
        if let Ok(Output::Data { stream, data, .. }) = &output {
            match stream {
                Stream::Stderr => self.stderr.take(data, |line| put_text(&mut events, "stderr", line)),
                _ => self.stdout.take(data, |line| put_text(&mut events, "stdout", line)),
            }
            return finish(events);
        }
        self.stdout.flush(|line| put_text(&mut events, "stdout", line));
        self.stderr.flush(|line| put_text(&mut events, "stderr", line));
        match output {
            Ok(Output::Data { .. }) => {}
            Ok(Output::Lost { length, .. }) => {
                put_text(
                    &mut events,
                    "stderr",
                    &format!("hibernal: {length} bytes of output are no longer kept"),
                );
            }
            Ok(Output::Exited(exit)) => self.end(&mut events, Some(Outcome::Ended(exit))),
            Ok(Output::Interrupted(at)) => self.end(&mut events, Some(Outcome::Interrupted { at })),
            // With no code, since the command may well go on.
            Err(error) => {
                let error = json!({ "ename": "StreamError", "evalue": error.message, "traceback": [] });
                put(&mut events, "error", format_args!(",\"error\":{error}"));
            }
        }
        finish(events)
    }

    fn end(&self, events: &mut String, outcome: Option<Outcome>) {
        let Some((code, Some(problem))) = outcome.map(exit_code) else {
            let time = self.started.elapsed().as_millis();
            return put(events, "execution_complete", format_args!(",\"execution_time\":{time}"));
        };
        let name = match outcome {
            Some(Outcome::Ended(Exit { reason: ExitReason::TimedOut, .. })) => "CommandTimeout",
            _ => "CommandExecError",
        };
        let error =
            json!({ "ename": name, "evalue": code.to_string(), "exit_code": code, "traceback": [problem] });
        put(events, "error", format_args!(",\"error\":{error}"));
    }
}

pub(super) fn respond(
    Attachment { id, retry, output, .. }: Attachment,
    ends: Ends,
    is_background: bool,
) -> Response {
    let lines = || Lines { ends, ..Lines::default() };
    let mut teller = Teller { stdout: lines(), stderr: lines(), started: Instant::now() };
    let (mut first, headers) = (String::new(), [(CONTENT_TYPE, EVENT_STREAM), (CACHE_CONTROL, "no-cache")]);
    put_text(&mut first, "init", &id);
    if retry == Some(Retry::RolledBack) {
        put_text(&mut first, "stderr", &format!("hibernal: {}", Retry::ROLLED_BACK));
    }
    if is_background {
        teller.end(&mut first, None);
        return (headers, first).into_response();
    }
    let rest =
        output.map(move |output| teller.tell(output)).filter(|events| std::future::ready(!events.is_empty()));
    let ping = || {
        let mut event = String::new();
        put_text(&mut event, "ping", "pong");
        event.into()
    };
    (headers, streamed(kept_alive(stream::iter([first.into()]).chain(rest), PING, ping).map(Ok)))
        .into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines_of(text: &[u8], chunk: usize, ends: Ends) -> Vec<String> {
        let (mut lines, mut all) = (Lines { ends, ..Lines::default() }, Vec::new());
        text.chunks(chunk).for_each(|data| lines.take(data, |line| all.push(line.into())));
        lines.flush(|line| all.push(line.into()));
        all
    }

    #[test]
    fn lines_are_the_same_however_the_output_is_cut() {
        let text = ["a\r\n\r\n\n語\rb\n".as_bytes(), b"\xffend"].concat();
        for chunk in 1..=text.len() {
            assert_eq!(
                lines_of(&text, chunk, Ends::Removed),
                ["a", "\n", "\n", "語", "b", "\u{fffd}end"],
                "{chunk}"
            );
            assert_eq!(lines_of(&text, chunk, Ends::Kept).concat(), String::from_utf8_lossy(&text));
        }
    }

    #[test]
    fn endless_line_is_cut_between_characters() {
        let text = "語".repeat(MAX_LINE / 2);
        let lines = lines_of(text.as_bytes(), 65536, Ends::Removed);
        assert!(lines.len() == 2 && lines.concat() == text);
    }
}
