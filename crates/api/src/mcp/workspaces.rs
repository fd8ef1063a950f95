//! The tools that deal with a workspace as a whole.

use std::time::Duration;

use hibernal_engine::{ErrorKind, Filter, NewSnapshot, Resume, Right, Sandbox};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use super::tools::{Effect, Tool, Visit};
use crate::extract::{DEFAULT_PAGE, cursor};
use crate::refusal::{Refusal, Result};
use crate::{ingress, native, wire};

const LINK_LIFETIME: Duration = Duration::from_secs(24 * 3600);
const SNAPSHOTS_SHOWN: u32 = 10;

fn name_of(record: &hibernal_engine::model::Sandbox) -> String {
    record.name.clone().unwrap_or_else(|| record.id.to_string())
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Open {
    /// Such as "fix-login-bug". The id of an existing sandbox will also do.
    workspace: String,
    /// The template or snapshot to make a new workspace from. By default, Debian with Python, Node and git.
    template: Option<String>,
}

impl Tool for Open {
    const NAME: &str = "open";
    const DESCRIPTION: &str = "Open a workspace by name: create it if there is none, or else wake it with its \
        files and processes as they were left. Call this first. It is safe to repeat.";
    const EFFECT: Effect = Effect::Adds;

    async fn call(self, visit: &mut Visit) -> Result<String> {
        let (engine, caller) = (visit.app.engine.clone(), visit.caller.clone());
        let found = engine.sandbox(&caller, &self.workspace).await.and_then(Sandbox::present);
        let mut how = "Opened";
        if found.is_err_and(|error| error.kind == ErrorKind::NoSandbox) {
            let new = wire::NewSandbox {
                name: Some(self.workspace.clone()),
                template: self.template,
                ..Default::default()
            };
            caller.require(Right::Manage)?;
            match engine.create(&caller, native::new_sandbox(new)?, None).await {
                Ok(_) => how = "Created",
                // Another call has just made it.
                Err(error) if error.kind == ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error.into()),
            }
        }
        let sandbox = visit.enter(&self.workspace, Right::Use).await?;
        sandbox.resume(Resume::default()).await?;
        let (record, directory) = (sandbox.record(), sandbox.files(None).stat("").await?.path);
        let mut text = format!(
            "{how} workspace {} (id {}, template {}, {} CPUs, {} of memory). Commands and relative paths start in {directory}.",
            name_of(&record),
            record.id,
            record.template_name,
            record.resources.cpus,
            record.resources.memory,
        );
        for command in sandbox.commands(true, 10).await? {
            let words = command.argv.last().map_or("", String::as_str);
            text += &format!("\nStill running, as command {}: {words:.200}", command.id);
        }
        // A key for one sandbox may not list snapshots.
        if caller.require(Right::Look).is_ok() {
            for it in engine.snapshots(&caller, Some(record.id.as_str()), None, SNAPSHOTS_SHOWN).await?.items
            {
                text += &format!(
                    "\nSnapshot {}, from {:.0}",
                    it.name.unwrap_or_else(|| it.id.to_string()),
                    it.created_at
                );
            }
        }
        Ok(text)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Workspaces {
    /// From the end of the last result, for the next page.
    after: Option<String>,
}

impl Tool for Workspaces {
    const NAME: &str = "workspaces";
    const DESCRIPTION: &str = "List the workspaces that exist, newest first. This wakes none.";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, visit: &mut Visit) -> Result<String> {
        visit.caller.require(Right::Look)?;
        let filter = Filter { after: cursor(self.after)?, ..Filter::default() };
        let page = visit.app.engine.list(&visit.caller, &filter, DEFAULT_PAGE).await?;
        let lines = page.items.iter().map(|it| {
            format!(
                "{}: {}, template {}, created {:.0}",
                name_of(it),
                it.state.kind().as_str(),
                it.template_name,
                it.created_at
            )
        });
        let lines: Vec<_> =
            lines.chain(page.next.map(|next| format!("[For more, give after=\"{next}\"]"))).collect();
        Ok(if lines.is_empty() { "There are none.".into() } else { lines.join("\n") })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Snapshot {
    workspace: String,
    /// It must differ from the name of every other snapshot, in any workspace.
    name: Option<String>,
    /// False keeps only the files, which is quicker and works for any process.
    memory: Option<bool>,
}

impl Tool for Snapshot {
    const NAME: &str = "snapshot";
    const DESCRIPTION: &str = "Keep the workspace's files and running processes as they are now, to roll back to \
        later. The workspace carries on.";
    const EFFECT: Effect = Effect::Adds;

    async fn call(self, visit: &mut Visit) -> Result<String> {
        let sandbox = visit.enter(&self.workspace, Right::Manage).await?;
        let it = sandbox
            .snapshot(NewSnapshot { name: self.name, memory: self.memory, ..Default::default() }, None)
            .await?;
        Ok(format!("Took snapshot {}.", it.name.unwrap_or_else(|| it.id.to_string())))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Fork {
    workspace: String,
    /// For the new workspace.
    name: String,
    /// False copies only the files.
    memory: Option<bool>,
}

impl Tool for Fork {
    const NAME: &str = "fork";
    const DESCRIPTION: &str =
        "Copy a workspace, with its files and running processes, into a new and independent one.";
    const EFFECT: Effect = Effect::Adds;

    async fn call(self, visit: &mut Visit) -> Result<String> {
        let fork = hibernal_engine::Fork {
            count: 1,
            name: Some(self.name),
            memory: self.memory,
            ..Default::default()
        };
        let forks = visit.enter(&self.workspace, Right::Manage).await?.fork(fork, None).await?;
        let fork = forks.into_iter().next().ok_or_else(|| Refusal::invalid("no fork was made"))??.record();
        Ok(format!("Forked into workspace {} (id {}).", name_of(&fork), fork.id))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Rollback {
    workspace: String,
    /// A snapshot's name or id. Where the server has a store, also a time, such as "10m ago".
    to: String,
}

impl Tool for Rollback {
    const NAME: &str = "rollback";
    const DESCRIPTION: &str = "Put a workspace's files and processes back as they were in a snapshot. What that \
        replaces is kept as a new snapshot, so it can be undone. Effects outside the workspace are not undone.";
    const EFFECT: Effect = Effect::Changes;

    async fn call(self, visit: &mut Visit) -> Result<String> {
        let undo =
            visit.enter(&self.workspace, Right::Manage).await?.roll_back(self.to.clone().into()).await?;
        Ok(format!("Rolled back to {}. To undo this, roll back to {}.", self.to, undo.id))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PortUrl {
    workspace: String,
    port: std::num::NonZeroU16,
}

impl Tool for PortUrl {
    const NAME: &str = "port_url";
    const DESCRIPTION: &str = "Get a URL at which a person or program can reach an HTTP server in the workspace, \
        even one that listens only on localhost. Anyone who has the URL can use it.";
    const EFFECT: Effect = Effect::Adds;

    async fn call(self, visit: &mut Visit) -> Result<String> {
        let (sandbox, port) = (visit.enter(&self.workspace, Right::Use).await?, self.port.get());
        if sandbox.is_public(port) {
            return Ok(ingress::url(&visit.app, &sandbox, port));
        }
        let (token, until) = sandbox.link(port, LINK_LIFETIME).await?;
        Ok(format!("{}\nIt works until {until:.0}.", ingress::link_url(&visit.app, &sandbox, port, &token)))
    }
}
