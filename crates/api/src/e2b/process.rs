//! envd's process service.

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use hibernal_engine::protocol::frame::Stream;
use hibernal_engine::protocol::{
    self, CommandInfo, Control, Env, Exit, ExitReason, ExitStatus, Scope, Selector, TerminalSize, Until,
};
use hibernal_engine::{Attachment, Error, ErrorKind, NewCommand, Output, Retry};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{self, Opening, Pace};
use super::envd::Session;
use crate::App;
use crate::extract::Input;
use crate::refusal::{Refusal, Result};

/// For this long after a process has ended, connecting to it still gives its status.
const STATUS_KEPT_MS: i64 = 30_000;
const SIGKILL: u8 = 9;
const SIGTERM: u8 = 15;

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/Start", post(start))
        .route("/Connect", post(attach))
        .route("/List", post(list))
        .route("/SendInput", post(send_input))
        .route("/StreamInput", post(stream_input))
        .route("/CloseStdin", post(close_stdin))
        .route("/Update", post(update))
        .route("/SendSignal", post(send_signal))
}

#[derive(Deserialize)]
struct Start {
    process: Program,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Program {
    cmd: String,
    args: Vec<String>,
    envs: Env,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: PtySize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PtySize {
    cols: u16,
    rows: u16,
}

impl From<Pty> for TerminalSize {
    fn from(Pty { size: PtySize { cols, rows } }: Pty) -> Self {
        Self { cols, rows }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Process {
    Pid(u32),
    Tag(String),
}

impl From<Process> for Selector {
    fn from(process: Process) -> Self {
        match process {
            Process::Pid(pid) => Self::Pid(pid),
            Process::Tag(tag) => Self::Tag(tag),
        }
    }
}

#[derive(Deserialize)]
struct Selection {
    process: Process,
}

async fn start(session: Session, pace: Pace, Opening(request): Opening<Start>) -> Result<Response> {
    let Program { cmd, args, envs, cwd } = request.process;
    let command = NewCommand {
        argv: [cmd].into_iter().chain(args).collect(),
        env: envs,
        cwd: cwd.filter(|cwd| !cwd.is_empty()),
        user: session.user,
        tag: request.tag,
        input: match (request.pty, request.stdin) {
            (Some(pty), _) => protocol::Input::Terminal(pty.into()),
            (None, Some(false)) => protocol::Input::Null,
            (None, _) => protocol::Input::Pipe,
        },
        timeout: pace.timeout.map(|timeout| (timeout, Scope::Process)),
        ..NewCommand::default()
    };
    Ok(events(session.sandbox.start(command, Until::Close).await?, pace))
}

async fn attach(session: Session, pace: Pace, Opening(request): Opening<Selection>) -> Result<Response> {
    let attachment = session.sandbox.attach(request.process.into(), None, Until::Close).await?;
    let long_ago = Timestamp::now().as_millisecond() - STATUS_KEPT_MS;
    if attachment.exit.is_some_and(|exit| exit.at_ms < long_ago) {
        return Err(Refusal::new(
            StatusCode::NOT_FOUND,
            format!("process with pid {} not found", attachment.pid),
        ));
    }
    Ok(events(attachment, pace))
}

fn events(attachment: Attachment, pace: Pace) -> Response {
    let started = stream::iter([Ok(json!({ "start": { "pid": attachment.pid } }))]);
    let warning = (attachment.retry == Some(Retry::RolledBack)).then(|| Ok(remark(Retry::ROLLED_BACK)));
    let output = attachment.output.map(move |output| match output? {
        Output::Lost { offset: 0, length } if attachment.retry.is_some() => {
            Ok(remark(&format!("the first {length} bytes of output are no longer kept")))
        }
        output => event(output),
    });
    let events = started.chain(stream::iter(warning)).chain(output);
    pace.respond(events.map_ok(|event| json!({ "event": event })), || {
        Ok(json!({ "event": { "keepalive": {} } }))
    })
}

/// The protocol has no other place for what a retry has to be told.
fn remark(text: &str) -> Value {
    json!({ "data": { "stderr": BASE64_STANDARD.encode(format!("hibernal: {text}\n")) } })
}

fn event(output: Output) -> Result<Value> {
    match output {
        Output::Data { stream, data, .. } => {
            let name = match stream {
                Stream::Main => "stdout",
                Stream::Stderr => "stderr",
                Stream::Terminal => "pty",
            };
            Ok(json!({ "data": { name: BASE64_STANDARD.encode(data) } }))
        }
        Output::Lost { length, .. } => Err(Refusal::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            format!(
                "this client stopped reading while another was waiting, and missed {length} bytes of output"
            ),
        )),
        Output::Interrupted(_) => Err(Error::new(ErrorKind::Interrupted, "the sandbox was stopped").into()),
        Output::Exited(exit) if exit.reason == ExitReason::TimedOut => Err(connect::deadline_exceeded()),
        Output::Exited(exit) => Ok(json!({ "end": end(exit) })),
    }
}

fn end(exit: Exit) -> Value {
    let (code, status) = match exit.status {
        ExitStatus::Code(code) => (i32::from(code), format!("exit status {code}")),
        ExitStatus::Signal(SIGKILL) => (-1, "signal: killed".into()),
        ExitStatus::Signal(SIGTERM) => (-1, "signal: terminated".into()),
        ExitStatus::Signal(signal) => (-1, format!("signal: {signal}")),
    };
    let mut end = json!({ "exitCode": code, "exited": code >= 0, "status": status });
    if exit.reason == ExitReason::OutOfMemory {
        end["error"] = format!("{status}: the sandbox ran out of memory").into();
    } else if code != 0 {
        end["error"] = status.into();
    }
    end
}

async fn list(session: Session) -> Result<Json<Value>> {
    let describe = |info: CommandInfo| {
        let (cmd, args) = info.argv.split_first().unzip();
        let config = json!({ "cmd": cmd, "args": args, "envs": info.env, "cwd": info.cwd });
        json!({ "pid": info.pid, "tag": info.tag, "config": config })
    };
    let processes: Value = session.sandbox.running_commands().await?.into_iter().map(describe).collect();
    Ok(Json(json!({ "processes": processes })))
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Keys {
    Stdin(String),
    Pty(String),
}

impl Keys {
    fn is_for_terminal(&self) -> bool {
        matches!(self, Self::Pty(_))
    }

    fn decode(self) -> hibernal_engine::Result<Bytes> {
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        BASE64_STANDARD.decode(text).map(Bytes::from).map_err(|_| Error::invalid("the input is not base64"))
    }
}

#[derive(Deserialize)]
struct SendInput {
    process: Process,
    input: Keys,
}

async fn send_input(session: Session, Input(request): Input<SendInput>) -> Result<Json<Value>> {
    let terminal = Some(request.input.is_for_terminal());
    session
        .sandbox
        .feed(request.process.into(), terminal, stream::iter([Ok(request.input.decode()?)]))
        .await?;
    Ok(Json(json!({})))
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start(Selection),
    Data { input: Keys },
    Keepalive {},
}

async fn stream_input(session: Session, body: Body) -> Result<Response> {
    let mut events = connect::messages(body);
    let Some(InputEvent::Start(Selection { process })) = events.try_next().await? else {
        return Err(Refusal::invalid("the stream must begin with a start message"));
    };
    let keys = events.try_filter_map(async |event| match event {
        InputEvent::Start(_) => Err(Refusal::invalid("the stream has a second start message")),
        InputEvent::Data { input } => Ok(Some(input)),
        InputEvent::Keepalive {} => Ok(None),
    });
    let mut keys = std::pin::pin!(keys);
    let first = keys.try_next().await?;
    let terminal = first.as_ref().map(Keys::is_for_terminal);
    let keys = stream::iter(first.map(Ok)).chain(keys.map_err(|refusal| Error::invalid(refusal.message)));
    session.sandbox.feed(process.into(), terminal, keys.map(|keys| keys?.decode())).await?;
    Ok(connect::acknowledge())
}

async fn control(session: Session, process: Process, action: Control) -> Result<Json<Value>> {
    session.sandbox.control(process.into(), action).await?;
    Ok(Json(json!({})))
}

async fn close_stdin(session: Session, Input(request): Input<Selection>) -> Result<Json<Value>> {
    control(session, request.process, Control::CloseInput).await
}

#[derive(Deserialize)]
struct Update {
    process: Process,
    pty: Pty,
}

async fn update(session: Session, Input(request): Input<Update>) -> Result<Json<Value>> {
    control(session, request.process, Control::Resize(request.pty.into())).await
}

#[derive(Deserialize)]
struct SendSignal {
    process: Process,
    signal: Value,
}

async fn send_signal(session: Session, Input(request): Input<SendSignal>) -> Result<Json<Value>> {
    // Protobuf's JSON gives an enum by name or by number.
    let known = [("SIGNAL_SIGKILL", SIGKILL), ("SIGNAL_SIGTERM", SIGTERM)];
    let signal =
        known.into_iter().find(|(name, number)| request.signal == *name || request.signal == *number);
    let (_, signal) =
        signal.ok_or_else(|| Refusal::invalid("the signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM"))?;
    control(session, request.process, Control::Signal { signal: signal.into(), scope: Scope::Process }).await
}
