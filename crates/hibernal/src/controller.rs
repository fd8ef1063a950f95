//! `hibernal controller`: what a Sandbox resource means. It is only a client of the native API.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use hibernal_api::wire::{Problem, Sandbox, SandboxPage, word};
use hibernal_engine::model::{Size, StateKind};
use hibernal_engine::parse_duration;
use hibernal_kubernetes::resource::{Found, Keeper, Verdict, Wanted, control};
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use crate::client::{Call, Client, Refused};

/// The metadata by which a sandbox is found whose id has not reached the resource's status.
const UID: &str = "kubernetes.uid";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    template: Option<String>,
    cpus: Option<u32>,
    memory: Option<String>,
    disk: Option<String>,
    idle: Option<String>,
    /// Without one, the sandbox sleeps when it is idle and wakes on access.
    state: Option<String>,
    env: BTreeMap<String, String>,
    metadata: BTreeMap<String, String>,
}

struct Sandboxes(Client);

pub(crate) async fn run(client: Client) -> Result<()> {
    control(Sandboxes(client)).await
}

fn size(text: &Option<String>, field: &str) -> Result<Option<Size>> {
    text.as_deref().map(str::parse).transpose().map_err(anyhow::Error::msg).context(field.to_owned())
}

/// How deeply a sandbox in that state sleeps.
fn depth(state: &str) -> Option<usize> {
    StateKind::PRESENT.iter().position(|kind| kind.as_str().eq_ignore_ascii_case(state))
}

fn camel_case(name: &str) -> String {
    name.split('_')
        .flat_map(|part| [part.get(..1).unwrap_or("").to_uppercase(), part.get(1..).unwrap_or("").into()])
        .collect()
}

impl Sandboxes {
    async fn id_of(&self, wanted: &Wanted) -> Result<Option<String>> {
        if wanted.id.is_some() {
            return Ok(wanted.id.clone());
        }
        let query = [("metadata", format!("{UID}={}", wanted.uid))];
        let page: SandboxPage = self.0.get(&["sandboxes"]).query(&query).fetch().await?;
        // Forks inherit the metadata.
        Ok(page.sandboxes.into_iter().find(|it| it.name.as_ref() == Some(&wanted.name)).map(|it| it.id))
    }

    /// `seen` is left as the sandbox was last seen. One that has been removed is never made anew in its place.
    async fn bring_about(&self, wanted: &Wanted, seen: &mut Option<Sandbox>) -> Result<()> {
        let mut spec = Option::<Spec>::deserialize(&wanted.spec)?.unwrap_or_default();
        let (cpus, memory, disk) = (spec.cpus, size(&spec.memory, "memory")?, size(&spec.disk, "disk")?);
        let idle = spec
            .idle
            .as_deref()
            .map(parse_duration)
            .transpose()
            .map_err(anyhow::Error::msg)
            .context("idle")?;
        let (wakes, idle) =
            (spec.state.is_none(), spec.state.as_ref().map(|_| 0.0).or(idle.map(|it| it.as_secs_f64())));
        let request = match self.id_of(wanted).await? {
            Some(id) => self.0.get(&["sandboxes", &id]),
            None => {
                spec.metadata.insert(UID.into(), wanted.uid.clone());
                self.0.post(&["sandboxes"]).json(&json!({
                    "name": wanted.name, "template": spec.template, "cpus": cpus, "memory_bytes": memory, "disk_bytes": disk,
                    "idle_seconds": idle, "wake_on_access": wakes, "env": spec.env, "metadata": spec.metadata,
                }))
            }
        };
        let now: &mut Sandbox = seen.insert(request.fetch().await?);
        let (id, present) = (
            now.id.clone(),
            depth(&now.state).context("it was removed; undelete it, or delete this resource")?,
        );
        let post = |verb, body| self.0.post(&["sandboxes", &id, verb]).json(&body);

        if now.wake_on_access != wakes
            || idle.is_some_and(|idle| idle != now.idle_seconds.map_or(0.0, f64::from))
        {
            let settings = json!({ "wake_on_access": wakes, "idle_seconds": idle });
            *now = self.0.request(Method::PATCH, &["sandboxes", &id]).json(&settings).fetch().await?;
        }
        let sizes = (now.cpus, now.memory_bytes, now.disk_bytes);
        if (cpus.unwrap_or(sizes.0), memory.unwrap_or(sizes.1), disk.unwrap_or(sizes.2)) != sizes {
            *now = post("resize", json!({ "cpus": cpus, "memory_bytes": memory, "disk_bytes": disk }))
                .fetch()
                .await?;
        }
        match spec.state.as_deref().and_then(depth) {
            Some(0) if present > 0 => *now = post("resume", json!({})).fetch().await?,
            Some(wanted) if wanted > present => {
                *now = post("pause", json!({ "to": StateKind::PRESENT[wanted].as_str() })).fetch().await?;
            }
            _ => {}
        }
        Ok(())
    }
}

fn verdict(kind: &'static str, holds: bool, reason: &str, message: impl Into<String>) -> Verdict {
    Verdict { kind, holds, reason: camel_case(reason), message: message.into() }
}

impl Keeper for Sandboxes {
    async fn converge(&self, wanted: &Wanted) -> (Found, Vec<Verdict>) {
        let mut seen = None;
        let ready = match self.bring_about(wanted, &mut seen).await {
            Ok(()) => verdict("Ready", true, "as_wanted", ""),
            Err(error) => {
                let code = error.downcast_ref().map_or("failed", |Refused(Problem { code, .. })| code);
                verdict("Ready", false, code, format!("{error:#}"))
            }
        };
        let Some(Sandbox { id, state, node, save_failure, recovery, .. }) = seen else {
            return (Found { id: wanted.id.clone(), ..Found::default() }, vec![ready]);
        };
        let saving = match save_failure {
            Some(failure) => verdict("Saving", false, "failing", failure),
            None => verdict("Saving", true, "working", ""),
        };
        let recovered = match recovery {
            Some(it) => verdict(
                "Recovered",
                true,
                &word(&it.reason),
                format!("at {:.0}; \"hibernal info\" has the report", it.at),
            ),
            None => verdict("Recovered", false, "nothing_lost", ""),
        };
        (
            Found { id: Some(id), state: Some(camel_case(&state)), node: Some(node) },
            vec![ready, saving, recovered],
        )
    }

    async fn remove(&self, wanted: &Wanted) -> Result<()> {
        let Some(id) = self.id_of(wanted).await? else { return Ok(()) };
        match self.0.delete(&["sandboxes", &id]).call().await {
            Err(error) if !Refused::has_code(&error, "sandbox_not_found") => Err(error),
            _ => Ok(()),
        }
    }
}
