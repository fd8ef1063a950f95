//! OpenSandbox's request for a new sandbox, and its defaults.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use hibernal_engine::image::{Login, architecture, registry_of};
use hibernal_engine::model::{
    DeadlineAction, Ingress, Metadata, PublicPorts, Size, Source, TimeLimits, Wake,
};
use hibernal_engine::protocol::Env;
use hibernal_engine::{
    Caller, EgressChange, INTERPRETER_PORTS, NewMount, NewSandbox, NewService, NewSource, NewVolume, Vault,
    WantedResources, is_interpreter_image,
};
use jiff::Timestamp;
use serde::Deserialize;

use super::policy::NetworkPolicy;
use crate::App;
use crate::extract::Others;
use crate::refusal::{Refusal, Result};

/// What the SDKs send to keep a container alive. A sandbox needs none, so it is shown and not run.
pub(super) const IDLE_ENTRYPOINT: [&str; 3] = ["tail", "-f", "/dev/null"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Create {
    image: Option<Image>,
    snapshot_id: Option<String>,
    template_id: Option<String>,
    entrypoint: Option<Vec<String>>,
    timeout: Option<u32>,
    resource_limits: Option<Limits>,
    env: Option<Env>,
    metadata: Option<Metadata>,
    volumes: Option<Vec<Volume>>,
    network_policy: Option<NetworkPolicy>,
    credential_proxy: Option<Switch>,
    secure_access: Option<bool>,
    platform: Option<Platform>,
    lifecycle: Option<Lifecycle>,
    extensions: Option<Others>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct Image {
    uri: String,
    auth: Option<Auth>,
}

#[derive(Deserialize)]
struct Auth {
    username: String,
    password: String,
}

#[derive(Deserialize)]
struct Switch {
    #[serde(default)]
    enabled: bool,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    arch: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    idle_policy: Option<IdlePolicy>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct IdlePolicy {
    idle_timeout_seconds: Option<u32>,
    on_idle: Option<String>,
    wake_on_access: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    mount_path: PathBuf,
    read_only: Option<bool>,
    sub_path: Option<PathBuf>,
    host: Option<Host>,
    pvc: Option<Claim>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct Host {
    path: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Claim {
    claim_name: String,
    create_if_not_exists: Option<bool>,
    storage: Option<String>,
    access_modes: Option<Vec<String>>,
    #[serde(flatten)]
    others: Others,
}

/// Quantities as Kubernetes writes them.
pub(super) type Limits = BTreeMap<String, String>;

fn size(field: &str, text: &str) -> Result<Size> {
    let size = text.trim().parse().map(Size).or_else(|_| text.parse());
    size.map_err(|problem| Refusal::invalid(format!("{field}: {problem}")))
}

/// A part of a CPU is rounded up.
fn cpus(text: &str) -> Result<u32> {
    let (number, parts) = text.trim().strip_suffix('m').map_or((text.trim(), 1.0), |number| (number, 1000.0));
    let count = number.parse::<f64>().ok().filter(|count| count.is_finite() && *count > 0.0);
    let unfit = || Refusal::invalid(format!("resourceLimits.cpu: {text:?} is not like 2, 0.5 or 500m"));
    count.map(|count| (count / parts).ceil() as u32).ok_or_else(unfit)
}

pub(super) fn resources(limits: &Limits) -> Result<WantedResources> {
    let mut wanted = WantedResources::default();
    for (name, text) in limits {
        let field = format!("resourceLimits.{name}");
        match name.as_str() {
            "cpu" => wanted.cpus = Some(cpus(text)?),
            "memory" => wanted.memory = Some(size(&field, text)?),
            "disk" | "storage" | "ephemeral-storage" => wanted.disk = Some(size(&field, text)?),
            _ => return Err(Refusal::unsupported(field)),
        }
    }
    Ok(wanted)
}

pub(super) fn time_until(at: Timestamp, field: &str) -> Result<Duration> {
    let left = at.duration_since(Timestamp::now()).try_into();
    left.map_err(|_| Refusal::invalid(format!("{field} must lie in the future")))
}

impl Lifecycle {
    fn translate(self) -> Result<(Duration, Wake)> {
        self.others.refuse(&["preStart", "periodic", "renewalPolicy"])?;
        let Some(policy) = self.idle_policy else { return Ok((Duration::ZERO, Wake::Never)) };
        policy.others.refuse(&["activeProbe"])?;
        if let Some(action) = policy.on_idle.filter(|action| action != "pause") {
            return Err(Refusal::unsupported(format_args!("onIdle {action:?}")));
        }
        let wake = if policy.wake_on_access == Some(false) { Wake::Never } else { Wake::Always };
        Ok((Duration::from_secs(policy.idle_timeout_seconds.unwrap_or(0).into()), wake))
    }
}

impl Volume {
    /// With the volume to make, unless it exists.
    fn translate(self) -> Result<(NewMount, Option<NewVolume>)> {
        self.others.refuse(&["ossfs"])?;
        let below = self.sub_path.unwrap_or_default();
        if below.is_absolute() {
            return Err(Refusal::invalid(format!("the subPath {below:?} must be relative")));
        }
        let modes = self.pvc.as_ref().and_then(|claim| claim.access_modes.as_deref());
        let read_only = self.read_only == Some(true) || modes.is_some_and(|modes| modes == ["ReadOnlyMany"]);
        let (source, needed) = match (self.host, self.pvc) {
            (Some(Host { path }), None) => (NewSource::Host(path.join(below).components().collect()), None),
            (None, Some(Claim { claim_name: name, create_if_not_exists, storage, others, .. })) => {
                others.refuse(&["deleteOnSandboxTermination", "storageClass"])?;
                let quota = storage.map(|text| size("pvc.storage", &text)).transpose()?;
                let needed = NewVolume { name: name.clone(), quota, from: None };
                let source = NewSource::Volume { name, subpath: PathBuf::from("/").join(below) };
                (source, (create_if_not_exists != Some(false)).then_some(needed))
            }
            _ => return Err(Refusal::invalid("a volume has exactly one of host and pvc")),
        };
        Ok((NewMount { path: self.mount_path, read_only, source }, needed))
    }
}

impl Image {
    async fn template(self, app: &App, caller: &Caller) -> Result<String> {
        let registry = || registry_of(&self.uri).map_err(|error| Refusal::invalid(error.to_string()));
        let login =
            |Auth { username, password }| registry().map(|registry| Login { registry, username, password });
        let logins = self.auth.into_iter().map(login).collect::<Result<_>>()?;
        Ok(app.engine.template_for_image(caller, &self.uri, logins).await?)
    }
}

impl Create {
    /// With the volumes to make. Once all else is found fit, it pulls the image.
    pub(super) async fn prepare(self, app: &App, caller: &Caller) -> Result<(NewSandbox, Vec<NewVolume>)> {
        self.others.refuse(&["resourceRequests"])?;
        self.extensions.unwrap_or_default().refuse(&["poolRef", "access.renew.extend.seconds"])?;
        if let Some(Platform { os, arch }) =
            self.platform.filter(|it| it.os != "linux" || it.arch != architecture())
        {
            return Err(Refusal::unsupported(format_args!("the platform {os}/{arch}")));
        }
        let (idle, wake) = self.lifecycle.unwrap_or_default().translate()?;
        let volumes = self.volumes.into_iter().flatten().map(Volume::translate);
        let (mounts, needed): (_, Vec<_>) = volumes.collect::<Result<_>>()?;
        // The interpreter's image names a script that starts what the built-in template has running.
        let is_interpreter = self.image.as_ref().is_some_and(|image| is_interpreter_image(&image.uri));
        let is_idle = |argv: &Vec<String>| match &argv[..] {
            [] => true,
            [script] => is_interpreter && script.ends_with("/code-interpreter.sh"),
            _ => *argv == IDLE_ENTRYPOINT,
        };
        let service = |argv| NewService { argv, cwd: None, user: None };
        let mut new = NewSandbox {
            template: String::new(),
            source: None,
            entrypoint: self.entrypoint.filter(|argv| !is_idle(argv)).map(service),
            keeps_attachments: false,
            docker: false,
            isolation: None,
            mounts,
            name: None,
            resources: resources(&self.resource_limits.unwrap_or_default())?,
            timeout: self.timeout.map(|seconds| Duration::from_secs(seconds.into())),
            on_deadline: DeadlineAction::Expire,
            wake,
            lifetime: None,
            limits: TimeLimits {
                idle: Some(idle).filter(|idle| !idle.is_zero() || wake != Wake::Never),
                ..Default::default()
            },
            worker: None,
            ingress: Ingress {
                public_ports: match self.secure_access {
                    Some(true) => PublicPorts::Only(Default::default()),
                    _ => PublicPorts::AllBut(INTERPRETER_PORTS.into()),
                },
                https_ports: Default::default(),
                loopback_ports: true,
                host_header: None,
            },
            egress: EgressChange {
                policy: self.network_policy.map(NetworkPolicy::translate).transpose()?,
                vault: Some(self.credential_proxy.filter(|proxy| proxy.enabled).map(|_| Vault::default())),
                ..EgressChange::default()
            },
            saving: Default::default(),
            metadata: self.metadata.unwrap_or_default(),
            env: self.env.unwrap_or_default(),
        };
        (new.source, new.template) = match (self.image, self.snapshot_id, self.template_id) {
            (Some(image), None, None) => {
                (Some(Source::Image(image.uri.clone())), image.template(app, caller).await?)
            }
            (None, Some(id), None) => {
                let id = app.engine.snapshot(caller, &id).await?.id.to_string();
                (Some(Source::Snapshot(id.clone())), id)
            }
            (None, None, Some(name)) => (None, name),
            _ => return Err(Refusal::invalid("give exactly one of image, snapshotId and templateId")),
        };
        Ok((new, needed.into_iter().flatten().collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_as_kubernetes_writes_them() {
        assert_eq!(["1", "100m", "1500m", " 0.5", "2.0"].map(|text| cpus(text).unwrap()), [1, 1, 2, 1, 2]);
        assert!(["", "m", "0", "-1", "NaN", "inf", "1Gi"].iter().all(|text| cpus(text).is_err()));
        let sizes = ["2Gi", "512Mi", "1G", "134217728"].map(|text| size("", text).unwrap().0);
        assert_eq!(sizes, [2 << 30, 512 << 20, 1_000_000_000, 128 << 20]);
    }
}
