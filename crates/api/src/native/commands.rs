//! Commands.

use std::future::ready;

use axum::Json;
use axum::extract::{Path, Request};
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::{StreamExt, TryStreamExt, stream};
use hibernal_engine::protocol::{self, Control, Scope, Selector, Until};
use hibernal_engine::{Attachment, Keyed, OPERATION_VARIABLE, SETUP_VARIABLE, Sandbox};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::wire::{Command, CommandLine, NewCommand, Signal, Terminal};
use super::{Idempotency, LINES, lines};
use crate::access::{Named, USE};
use crate::extract::{DEFAULT_PAGE, Input, Query, Retriable};
use crate::refusal::{Refusal, Result};
use crate::{App, body};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(run_command, list_commands))
        .routes(routes!(get_command))
        .routes(routes!(read_output))
        .routes(routes!(wait_for_exit))
        .routes(routes!(write_input))
        .routes(routes!(send_signal))
        .routes(routes!(resize_terminal))
}

#[derive(Deserialize)]
struct Which {
    command: String,
}

fn follow(Attachment { id, pid, retry, output, .. }: Attachment) -> Response {
    lines(stream::iter([Ok(CommandLine::Started { id, pid, retry })]).chain(output.map_ok(CommandLine::from)))
}

/// Run a command
///
/// The stream ends when the process does, even if it leaves children in the background. With a key, the command
/// starts at most once, and its end is sent only when its receipt and files are saved.
#[utoipa::path(
    post, path = "/api/sandboxes/{id}/commands", request_body = NewCommand, params(Idempotency),
    responses((status = OK, content_type = LINES, body = CommandLine)),
)]
async fn run_command(
    Named(sandbox): Named<USE>,
    Retriable(mut request, keyed): Retriable<NewCommand>,
) -> Result<Response> {
    if let Some(Keyed { key, .. }) = keyed
        && request.env.insert(OPERATION_VARIABLE.into(), key.clone()).is_some_and(|other| other != key)
    {
        return Err(Refusal::invalid(format!("the Idempotency-Key differs from {OPERATION_VARIABLE}")));
    }
    request.env.extend(request.setup.then(|| (SETUP_VARIABLE.into(), "1".into())));
    let command = hibernal_engine::NewCommand {
        argv: request.argv,
        env: request.env,
        cwd: request.cwd,
        user: request.user,
        input: match request.terminal {
            Some(terminal) => protocol::Input::Terminal(terminal.into()),
            None if request.stdin => protocol::Input::Pipe,
            None => protocol::Input::Null,
        },
        timeout: request.timeout_seconds.map(|seconds| (seconds.into(), Scope::Tree)),
        ..Default::default()
    };
    let mut attachment = sandbox.start(command, Until::Exit).await?;
    if request.detach {
        attachment.output = stream::empty().boxed();
    }
    Ok(follow(attachment))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Listing {
    /// Leaves out those that have ended.
    #[serde(default)]
    running: bool,
    /// From 1 to 1000; 100 by default.
    limit: Option<u32>,
}

/// List commands, newest first
///
/// This wakes nothing. The last 10,000 are kept.
#[utoipa::path(get, path = "/api/sandboxes/{id}/commands", params(Listing), responses((status = OK, body = [Command])))]
async fn list_commands(
    Named(sandbox): Named<USE>,
    Query(query): Query<Listing>,
) -> Result<Json<Vec<Command>>> {
    let commands = sandbox.commands(query.running, query.limit.unwrap_or(DEFAULT_PAGE)).await?;
    Ok(Json(commands.into_iter().map(Command::from).collect()))
}

/// Describe a command
#[utoipa::path(get, path = "/api/sandboxes/{id}/commands/{command}", responses((status = OK, body = Command)))]
async fn get_command(Named(sandbox): Named<USE>, Path(which): Path<Which>) -> Result<Json<Command>> {
    Ok(Json(sandbox.command(&which.command).await?.into()))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Reading {
    #[serde(default)]
    offset: u64,
    /// Waits for more output, until the command ends.
    #[serde(default)]
    follow: bool,
}

/// Read a command's output from an offset
#[utoipa::path(
    get, path = "/api/sandboxes/{id}/commands/{command}/output", params(Reading),
    responses((status = OK, content_type = LINES, body = CommandLine)),
)]
async fn read_output(
    Named(sandbox): Named<USE>,
    Path(which): Path<Which>,
    Query(query): Query<Reading>,
) -> Result<Response> {
    let until = if query.follow { Until::Exit } else { Until::Now };
    Ok(follow(sandbox.attach(Selector::Id(which.command), Some(query.offset), until).await?))
}

/// Wait for a command to end
#[utoipa::path(
    get, path = "/api/sandboxes/{id}/commands/{command}/exit",
    responses((status = OK, content_type = LINES, body = CommandLine)),
)]
async fn wait_for_exit(Named(sandbox): Named<USE>, Path(which): Path<Which>) -> Result<Response> {
    let output = sandbox.attach(Selector::Id(which.command), None, Until::Exit).await?.output;
    Ok(lines(
        output.map_ok(CommandLine::from).try_filter(|line| ready(matches!(line, CommandLine::Exited(_)))),
    ))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Writing {
    /// Closes stdin after the body.
    #[serde(default)]
    close: bool,
}

/// Write to a command's stdin or terminal
///
/// The body is passed on as it arrives.
#[utoipa::path(
    post, path = "/api/sandboxes/{id}/commands/{command}/input", params(Writing),
    request_body(content_type = "application/octet-stream"), responses((status = NO_CONTENT)),
)]
async fn write_input(
    Named(sandbox): Named<USE>,
    Path(which): Path<Which>,
    Query(query): Query<Writing>,
    request: Request,
) -> Result<StatusCode> {
    sandbox.feed(Selector::Id(which.command.clone()), None, body::input(request)?).await?;
    match query.close {
        true => control(sandbox, which, Control::CloseInput).await,
        false => Ok(StatusCode::NO_CONTENT),
    }
}

async fn control(sandbox: Sandbox, which: Which, action: Control) -> Result<StatusCode> {
    sandbox.control(Selector::Id(which.command), action).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Signal a command
#[utoipa::path(
    post, path = "/api/sandboxes/{id}/commands/{command}/signal", request_body = Signal,
    responses((status = NO_CONTENT)),
)]
async fn send_signal(
    Named(sandbox): Named<USE>,
    Path(which): Path<Which>,
    Input(request): Input<Signal>,
) -> Result<StatusCode> {
    control(sandbox, which, Control::Signal { signal: request.signal, scope: Scope::Tree }).await
}

/// Resize a command's terminal
#[utoipa::path(
    put, path = "/api/sandboxes/{id}/commands/{command}/terminal", request_body = Terminal,
    responses((status = NO_CONTENT)),
)]
async fn resize_terminal(
    Named(sandbox): Named<USE>,
    Path(which): Path<Which>,
    Input(size): Input<Terminal>,
) -> Result<StatusCode> {
    control(sandbox, which, Control::Resize(size.into())).await
}
