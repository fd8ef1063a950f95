//! Sandboxes as E2B's control plane shows them.

use hibernal_engine::model::{self, DeadlineAction, Event, PublicPorts, State, Wake};
use hibernal_engine::{Sample, Sandbox, Token};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::App;
use crate::wire::word;

/// The lowest version for which the SDKs use all that is served here, so that a later feature fails cleanly
/// in the client.
pub(super) const ENVD_VERSION: &str = "0.6.4";
/// E2B has no way to say that a sandbox never ends.
const NEVER: SignedDuration = SignedDuration::from_hours(100 * 365 * 24);

/// Python's parsers take no more than six digits of a second.
pub(super) fn time(at: Timestamp) -> String {
    format!("{at:.6}")
}

/// Joins objects, leaving out the fields of `optional` that are null.
pub(crate) fn with(mut object: Value, optional: Value) -> Value {
    if let (Some(object), Value::Object(optional)) = (object.as_object_mut(), optional) {
        object.extend(optional.into_iter().filter(|(_, value)| !value.is_null()));
    }
    object
}

fn identity(record: &model::Sandbox) -> Value {
    json!({
        "templateID": record.template_name,
        "alias": record.template_name,
        "sandboxID": record.id,
        "clientID": record.node,
        "envdVersion": ENVD_VERSION,
    })
}

/// What a client needs to use a sandbox.
pub(super) fn handle(app: &App, sandbox: &Sandbox) -> Value {
    let record = sandbox.record();
    let is_private = record.ingress.public_ports != PublicPorts::All;
    let access = json!({
        "domain": app.config.domain,
        "envdAccessToken": sandbox.token(Token::Access),
        "trafficAccessToken": sandbox.token(Token::Traffic).filter(|_| is_private),
    });
    with(identity(&record), access)
}

fn volume_mount(mount: &model::Mount) -> Option<Value> {
    let model::MountSource::Volume { name, .. } = &mount.source else { return None };
    Some(json!({ "name": name, "path": mount.path }))
}

pub(super) fn listed(record: &model::Sandbox) -> Value {
    let (state, end) = match record.state {
        State::Running => ("running", record.due_at().unwrap_or(record.created_at + NEVER)),
        _ => ("paused", record.asleep_since.unwrap_or(record.changed_at)),
    };
    let facts = json!({
        "startedAt": time(record.created_at),
        "endAt": time(end),
        "cpuCount": record.resources.cpus,
        "memoryMB": record.resources.memory.whole_mib(),
        "diskSizeMB": record.resources.disk.whole_mib(),
        "state": state,
        "pausedRetentionSeconds": record.limits.retention.map(|period| period.as_secs()),
        "expiresAt": record.due_at().filter(|_| record.state != State::Running).map(time),
        "metadata": record.metadata,
        "volumeMounts": record.mounts.iter().filter_map(volume_mount).collect::<Value>(),
    });
    with(facts, identity(record))
}

pub(super) fn detail(app: &App, sandbox: &Sandbox) -> Value {
    let record = sandbox.record();
    let details = json!({
        "allowInternetAccess": record.egress.policy.allows_rest,
        "network": super::network::describe(sandbox),
        "lifecycle": {
            "onTimeout": if matches!(record.on_deadline, DeadlineAction::Pause(_)) { "pause" } else { "kill" },
            "autoResume": record.wake != Wake::Never,
        },
        "pauseMode": match record.state {
            State::Running => None,
            state if state == State::Frozen || record.memory.is_some() => Some("full"),
            _ => Some("filesystem"),
        },
    });
    with(with(listed(&record), handle(app, sandbox)), details)
}

pub(super) fn sample(sample: &Sample) -> Value {
    json!({
        "timestamp": time(sample.at),
        "timestampUnix": sample.at.as_second(),
        "cpuCount": sample.resources.cpus,
        "cpuUsedPct": sample.cpu_percent,
        "memUsed": sample.memory_used,
        "memTotal": sample.resources.memory,
        "memCache": sample.memory_cache,
        "diskUsed": sample.disk_used,
        "diskTotal": sample.resources.disk,
    })
}

pub(super) fn logs(events: &[Event]) -> Value {
    let line = |event: &Event| format!("{} ({})", word(&event.kind), word(&event.reason));
    let old = |event: &Event| json!({ "timestamp": time(event.at), "line": line(event) });
    let new = |event: &Event| json!({ "timestamp": time(event.at), "message": line(event), "level": "info", "fields": {} });
    json!({
        "logs": events.iter().map(old).collect::<Value>(),
        "logEntries": events.iter().map(new).collect::<Value>(),
    })
}
