//! Shell sessions. No shell waits between two runs: each reads the exported variables from a file, and writes them back.

use axum::extract::Path;
use axum::response::Response;
use axum::routing::{delete, post};
use axum::{Json, Router};
use futures_util::stream;
use hibernal_engine::model::CommandId;
use hibernal_engine::protocol::{EntryKind, Permissions, Selector, WriteOptions};
use hibernal_engine::{Error, ErrorKind, Sandbox};
use serde::Deserialize;
use serde_json::{Value, json};

use super::commands::{GRACE, Run};
use super::endpoints::Opened;
use super::files::files_of;
use super::quoted;
use super::stream::Ends;
use crate::App;
use crate::access::USE;
use crate::extract::Input;
use crate::refusal::{Refusal, Result};

/// In memory, since variables may be secret. So a session lasts as long as processes do.
const PREFIX: &str = "/dev/shm/execd-session-";
/// Its arguments are the file, a directory to change to or nothing, and the command, which may exit or set a trap.
const RUN: &str = r#"_session=$1 _command=$3
. "$1"; cd -- "$PWD" 2> /dev/null || cd
[ -z "$2" ] || cd -- "$2" || exit
_save() { set +x; unset SHLVL HIBERNAL_OP; export PWD; [ ! -e "$_session" ] || export -p >| "$_session"; }
trap '{ _save; } 2> /dev/null' EXIT
set --; eval "$_command"
{ _code=$?; _save; } 2> /dev/null; exit $_code"#;

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/session", post(create))
        .route("/session/{session}", delete(remove))
        .route("/session/{session}/run", post(run))
}

#[derive(Deserialize)]
struct Create {
    cwd: Option<String>,
}

async fn create(Opened(sandbox): Opened<USE>, Input(Create { cwd }): Input<Create>) -> Result<Json<Value>> {
    let (files, id, mut state) = (files_of(&sandbox), CommandId::random(), String::new());
    if let Some(cwd) = cwd.filter(|cwd| !cwd.is_empty()) {
        state = match files.stat(&cwd).await {
            Ok(entry) if entry.kind == EntryKind::Directory => format!("PWD={}\n", quoted(&entry.path)),
            Err(error) if error.kind != ErrorKind::NotFound => return Err(error.into()),
            _ => return Err(Refusal::invalid(format!("the cwd {cwd:?} is no directory"))),
        };
    }
    let permissions = Permissions { mode: Some(0o600), ..Permissions::default() };
    let options = WriteOptions { atomic: true, permissions, ..WriteOptions::default() };
    files.write(&format!("{PREFIX}{id}"), options, stream::iter([Ok(state.into())])).await?;
    Ok(Json(json!({ "session_id": id })))
}

#[derive(Deserialize)]
struct Which {
    session: String,
}

async fn file_of(sandbox: &Sandbox, Which { session }: Which) -> Result<String> {
    let missing = || Error::new(ErrorKind::NotFound, format!("session {session:?} was not found"));
    let path = format!("{PREFIX}{}", session.parse::<CommandId>().map_err(|_| missing())?);
    match files_of(sandbox).stat(&path).await {
        Err(error) if error.kind == ErrorKind::NotFound => Err(missing().into()),
        found => Ok(found.map(|_| path)?),
    }
}

async fn run(
    Opened(sandbox): Opened<USE>,
    Path(which): Path<Which>,
    ends: Ends,
    Input(mut request): Input<Run>,
) -> Result<Response> {
    let (file, cwd) = (file_of(&sandbox, which).await?, request.cwd.take().unwrap_or_default());
    let command =
        request.command.replace(RUN.into()).ok_or_else(|| Refusal::invalid("command is missing"))?;
    request.start(&sandbox, ends, vec!["bash".into(), file.clone(), cwd, command], Some(file)).await
}

async fn remove(Opened(sandbox): Opened<USE>, Path(which): Path<Which>) -> Result<()> {
    let file = file_of(&sandbox, which).await?;
    files_of(&sandbox).remove(&file).await?;
    match sandbox.terminate(Selector::Tag(file), GRACE).await {
        Err(error) if error.kind != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}
