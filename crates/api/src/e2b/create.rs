//! E2B's request for a new sandbox, and its defaults.

use std::collections::BTreeSet;
use std::time::Duration;

use hibernal_engine::model::{DeadlineAction, Depth, Ingress, Metadata, PublicPorts, Size, TimeLimits, Wake};
use hibernal_engine::protocol::Env;
use hibernal_engine::{NewMount, NewSandbox, NewSource, WantedResources};
use serde::Deserialize;

use super::ENVD_PORT;
use super::network::Egress;
use crate::Config;
use crate::extract::Others;
use crate::refusal::{Refusal, Result};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Create {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    metadata: Option<Metadata>,
    env_vars: Option<Env>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    volume_mounts: Option<Vec<VolumeMount>>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct VolumeMount {
    name: String,
    path: String,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Network {
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    mask_request_host: Option<String>,
    https_ports: Option<BTreeSet<u16>>,
    #[serde(flatten)]
    egress: Egress,
}

pub(super) fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

pub(super) fn retention(count: Option<u32>) -> Result<Option<Duration>> {
    match count {
        Some(..3600) => Err(Refusal::invalid("pausedRetentionSeconds must be at least 3600")),
        _ => Ok(count.map(seconds)),
    }
}

/// The key decides the team, whatever the namespace says.
pub(super) fn without_namespace(reference: &str) -> &str {
    reference.split_once('/').map_or(reference, |(_, name)| name)
}

/// From `[namespace/]name[:default]`.
pub(super) fn bare_name(reference: &str) -> &str {
    let name = without_namespace(reference);
    name.strip_suffix(":default").unwrap_or(name)
}

pub(super) fn depth(keep_memory: Option<bool>) -> Depth {
    if keep_memory.unwrap_or(true) { Depth::Frozen } else { Depth::Stopped }
}

pub(super) fn resources(cpus: Option<u32>, memory_mb: Option<u32>) -> WantedResources {
    WantedResources { cpus, memory: memory_mb.map(|count| Size::mib(count.into())), disk: None }
}

impl Create {
    pub(super) fn translate(self, default_timeout: u32, config: &Config) -> Result<NewSandbox> {
        let network = self.network.unwrap_or_default();
        self.others.refuse(&["iam"])?;
        let https_ports = network.https_ports.unwrap_or_default();
        if https_ports.contains(&ENVD_PORT) {
            return Err(Refusal::invalid(format!("httpsPorts cannot have envd's port, {ENVD_PORT}")));
        }

        let (pauses, depth) = (self.auto_pause.unwrap_or(config.e2b_persist), depth(self.auto_pause_memory));
        let may_wake = pauses && depth == Depth::Frozen;
        let wakes = self.auto_resume.map_or(config.e2b_persist && may_wake, |resume| resume.enabled);
        if wakes && !may_wake {
            return Err(Refusal::invalid("autoResume needs autoPause, with the memory kept"));
        }
        let mount = |VolumeMount { name, path }| NewMount {
            path: path.into(),
            read_only: false,
            source: NewSource::Volume { name, subpath: "/".into() },
        };
        Ok(NewSandbox {
            template: bare_name(&self.template).into(),
            source: None,
            entrypoint: None,
            keeps_attachments: true,
            docker: false,
            isolation: None,
            mounts: self.volume_mounts.into_iter().flatten().map(mount).collect(),
            name: None,
            resources: resources(self.cpu_count, self.memory_mb),
            timeout: Some(seconds(self.timeout.unwrap_or(default_timeout))),
            on_deadline: if pauses { DeadlineAction::Pause(depth) } else { DeadlineAction::Remove },
            wake: if wakes { Wake::IfMemoryKept } else { Wake::Never },
            lifetime: None,
            limits: TimeLimits {
                retention: retention(self.paused_retention_seconds)?,
                ..TimeLimits::default()
            },
            worker: None,
            saving: Default::default(),
            egress: network.egress.translate(self.allow_internet_access)?,
            ingress: Ingress {
                https_ports,
                public_ports: match network.allow_public_traffic {
                    Some(false) => PublicPorts::Only(Default::default()),
                    _ => PublicPorts::All,
                },
                loopback_ports: network.expose_localhost_ports.unwrap_or(true),
                host_header: network.mask_request_host.filter(|mask| !mask.is_empty()),
            },
            metadata: self.metadata.unwrap_or_default(),
            env: self.env_vars.unwrap_or_default(),
        })
    }
}
