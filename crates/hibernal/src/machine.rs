//! Commands about the machine and its server.

use anyhow::{Result, ensure};
use hibernal_api::wire::{Node, ServerStatus, StoreStatus};
use hibernal_engine::{Programs, doctor};
use serde::Serialize;

use crate::client::{Call, Client};
use crate::print::{self, Format};

const NO_STORE: &str = "none: if this host is lost, its sandboxes are lost with it (see \"serve --store\")";

#[derive(Serialize)]
struct Finding {
    name: &'static str,
    ok: bool,
    /// Whether the server refuses to start without it.
    required: bool,
    detail: String,
}

pub(crate) async fn doctor(format: Format, programs: &Programs) -> Result<()> {
    let (required, mut optional) = (doctor::checks(), vec![doctor::check_criu(&programs.criu)]);
    if required.iter().all(|check| check.result.is_ok()) {
        optional.extend(doctor::check_isolations(programs).await?);
    }
    let checks = required.into_iter().map(|check| (check, true));
    let checks = checks.chain(optional.into_iter().map(|check| (check, false)));
    let finding = |(check, required): (doctor::Check, bool)| Finding {
        name: check.name,
        ok: check.result.is_ok(),
        required,
        detail: check.result.unwrap_or_else(|problem| problem),
    };
    let findings: Vec<_> = checks.map(finding).collect();
    let row = |found: &Finding| {
        let verdict = match (found.ok, found.required) {
            (true, _) => "ok",
            (false, true) => "FAIL",
            (false, false) => "warn",
        };
        vec![verdict.into(), found.name.into(), found.detail.clone()]
    };
    format.show(&findings, &[], |findings| findings.iter().map(row).collect())?;
    ensure!(
        findings.iter().all(|found| found.ok || !found.required),
        "this machine cannot run sandboxes yet"
    );
    Ok(())
}

fn describe_store(store: &StoreStatus) -> String {
    let lag = store.greatest_lag_seconds.0.as_secs_f64();
    let state = match store.unsaved {
        0 => "everything is saved".into(),
        count => format!("{count} unsaved, with a lag of up to {lag:.1} s"),
    };
    let parts = [
        Some(&store.url).filter(|url| !url.is_empty()),
        store.problem.as_ref(),
        store.generation.is_some().then_some(&state),
    ];
    parts.into_iter().flatten().cloned().collect::<Vec<_>>().join("; ")
}

fn describe_node(Node { id, state, host, load_percent, has_room, .. }: &Node) -> String {
    let host = host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
    format!("{id}{host}: {state}, load {load_percent}%{}", if *has_room { "" } else { ", no room" })
}

pub(crate) async fn status(client: &Client, format: Format) -> Result<()> {
    format.show_facts(&client.get(&["status"]).fetch::<ServerStatus>().await?, |status| {
        let counts: Vec<_> =
            status.sandboxes.iter().map(|(state, count)| format!("{count} {state}")).collect();
        let facts = [
            ("server", format!("{}, version {}, node {}", client.url, status.version, status.node)),
            ("team", status.team.clone()),
            ("started", print::time(status.started_at)),
            ("host", format!("{} CPUs, {}", status.cpus, status.memory_bytes)),
            (
                "pool",
                format!("{} free of {}, on {}", status.pool_free_bytes, status.pool_bytes, status.pool)
                    .trim_end_matches(", on ")
                    .into(),
            ),
            ("store", status.store.as_ref().map_or(NO_STORE.into(), describe_store)),
            ("sandboxes", if counts.is_empty() { "none".into() } else { counts.join(", ") }),
            (
                "hibernation",
                format!("{}{}", if status.can_hibernate { "" } else { "off: " }, status.hibernation),
            ),
            ("spares", status.spares.to_string()),
        ];
        let nodes = status.nodes.iter().map(|node| ("node", describe_node(node)));
        facts.into_iter().chain(nodes).map(|(name, fact)| (name, Some(fact))).collect()
    })
}

pub(crate) async fn env(client: &Client) -> Result<()> {
    let status: ServerStatus = client.get(&["status"]).fetch().await?;
    let scheme = client.url.split_once(':').unwrap_or_default().0.to_ascii_lowercase();
    let exports = [
        ("HIBERNAL_URL", &client.url),
        ("HIBERNAL_API_KEY", &client.key),
        ("E2B_API_URL", &client.url),
        ("E2B_SANDBOX_URL", &client.url),
        // Without these two, some calls would go to E2B's cloud.
        ("E2B_VOLUME_API_URL", &client.url),
        ("E2B_DOMAIN", &status.domain),
        ("E2B_API_KEY", &client.key),
        ("OPEN_SANDBOX_DOMAIN", &client.url),
        ("OPEN_SANDBOX_PROTOCOL", &scheme),
        ("OPEN_SANDBOX_API_KEY", &client.key),
    ];
    exports
        .into_iter()
        .try_for_each(|(name, value)| print::line(format!("export {name}={}", print::quoted(value))))
}
