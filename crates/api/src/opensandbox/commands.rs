//! Commands, in the foreground and the background.

use std::time::Duration;

use axum::extract::Path;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use hibernal_engine::model::Outcome;
use hibernal_engine::protocol::{Env, Scope, Selector, Until};
use hibernal_engine::{NewCommand, Sandbox};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::endpoints::Opened;
use super::stream::{self, Ends, exit_code};
use crate::App;
use crate::access::USE;
use crate::e2b::with;
use crate::extract::{Input, Query};
use crate::refusal::{Refusal, Result};

pub(super) const GRACE: Duration = Duration::from_secs(3);
const SHELL: &str = "/bin/bash";
/// The SDKs set a variable for all later commands by appending it to this.
const ENV_FILE: &str = "/var/tmp/execd.env";

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/command", post(run).delete(interrupt))
        .route("/command/status/{command}", get(status))
        .route("/command/{command}/logs", get(logs))
}

#[derive(Deserialize)]
pub(super) struct Run {
    pub(super) command: Option<String>,
    argv: Option<Vec<String>>,
    pub(super) cwd: Option<String>,
    background: Option<bool>,
    /// In milliseconds.
    timeout: Option<u64>,
    uid: Option<u32>,
    gid: Option<u32>,
    envs: Option<Env>,
}

impl Run {
    /// With `arguments` after those of the shell.
    pub(super) async fn start(
        self,
        sandbox: &Sandbox,
        ends: Ends,
        arguments: Vec<String>,
        tag: Option<String>,
    ) -> Result<Response> {
        let (takes_any_shell, argv) = match (self.command.filter(|it| !it.is_empty()), self.argv) {
            (Some(script), None) => {
                (true, [SHELL.into(), "-c".into(), script].into_iter().chain(arguments).collect())
            }
            (None, Some(argv)) => (false, argv),
            _ => return Err(Refusal::invalid("give exactly one of command and argv")),
        };
        let user = match (self.uid, self.gid) {
            (None, None) => sandbox.image_user(),
            (Some(uid), None) => uid.to_string(),
            (Some(uid), Some(gid)) => format!("{uid}:{gid}"),
            (None, Some(_)) => return Err(Refusal::invalid("gid needs uid")),
        };
        if self.cwd.as_ref().is_some_and(|cwd| cwd.starts_with('$') || cwd.contains("${")) {
            return Err(Refusal::unsupported("a variable in cwd"));
        }
        let mut env = self.envs.unwrap_or_default();
        env.entry("EXECD_ENVS".into()).or_insert(ENV_FILE.into());
        let command = NewCommand {
            argv,
            takes_any_shell,
            env_file: Some(ENV_FILE.into()),
            env,
            cwd: self.cwd.filter(|cwd| !cwd.is_empty()),
            user: Some(user),
            tag,
            timeout: self.timeout.filter(|it| *it > 0).map(|it| (Duration::from_millis(it), Scope::Tree)),
            ..NewCommand::default()
        };
        Ok(stream::respond(sandbox.start(command, Until::Exit).await?, ends, self.background == Some(true)))
    }
}

async fn run(Opened(sandbox): Opened<USE>, ends: Ends, Input(request): Input<Run>) -> Result<Response> {
    request.start(&sandbox, ends, Vec::new(), None).await
}

#[derive(Deserialize)]
struct Which {
    id: String,
}

#[derive(Deserialize)]
struct Command {
    command: String,
}

async fn interrupt(Opened(sandbox): Opened<USE>, Query(which): Query<Which>) -> Result<()> {
    Ok(sandbox.terminate(Selector::Id(which.id), GRACE).await?)
}

async fn status(
    Opened(sandbox): Opened<USE>,
    Path(Command { command }): Path<Command>,
) -> Result<Json<Value>> {
    let command = sandbox.command(&command).await?;
    let content = match &command.argv[..] {
        [shell, option, .., script] if shell == SHELL && option == "-c" => script.clone(),
        argv => argv.join(" "),
    };
    let finished_at = command.outcome.and_then(|outcome| match outcome {
        Outcome::Ended(exit) => Timestamp::from_millisecond(exit.at_ms).ok(),
        Outcome::Interrupted { at } => Some(at),
    });
    let (code, error) = command.outcome.map(exit_code).unzip();
    Ok(Json(with(
        json!({ "id": command.id, "content": content, "running": code.is_none(), "started_at": command.started_at }),
        json!({ "exit_code": code, "error": error, "finished_at": finished_at }),
    )))
}

#[derive(Deserialize)]
struct Place {
    cursor: Option<u64>,
}

async fn logs(
    Opened(sandbox): Opened<USE>,
    Path(Command { command }): Path<Command>,
    Query(Place { cursor }): Query<Place>,
) -> Result<Response> {
    let (cursor, mut text) = (cursor.unwrap_or(0), String::new());
    let output = sandbox.transcript(&command, cursor).await?;
    if output.start > cursor {
        text = format!("hibernal: {} bytes of output are no longer kept\n", output.start - cursor);
    }
    text.push_str(&String::from_utf8_lossy(&output.data));
    Ok(([("execd-commands-tail-cursor", output.end().to_string())], text).into_response())
}
