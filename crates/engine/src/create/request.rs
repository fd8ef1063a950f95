//! What a create can ask for.

use std::time::Duration;

use hibernal_protocol::Env;

use crate::admission::{self, require};
use crate::model::{self, DeadlineAction, Ingress, Isolation, Metadata, SaveSettings, TimeLimits, Wake};
use crate::{
    Caller, EgressChange, Engine, Error, NewMount, NewService, Result, WantedResources, parse_duration,
};

/// Each API fills this in from its own defaults.
#[derive(Debug, Clone)]
pub struct NewSandbox {
    /// A template, or else a snapshot, or a sandbox and one of its saves as `SANDBOX@POINT`.
    pub template: String,
    /// For the record alone.
    pub source: Option<model::Source>,
    /// Declared as the service [`ENTRYPOINT`](super::ENTRYPOINT), by default for the user that Docker would take.
    pub entrypoint: Option<NewService>,
    /// Without this, a snapshot's mounts, vault and entrypoint are left behind.
    pub keeps_attachments: bool,
    /// With the base template, it means the one that has Docker.
    pub docker: bool,
    /// By default a snapshot's, or else the server's.
    pub isolation: Option<Isolation>,
    /// Besides those of a snapshot.
    pub mounts: Vec<NewMount>,
    pub name: Option<String>,
    pub resources: WantedResources,
    pub timeout: Option<Duration>,
    pub on_deadline: DeadlineAction,
    pub wake: Wake,
    /// Makes the sandbox ephemeral.
    pub lifetime: Option<Duration>,
    /// The team's defaults fill these in, and the server's the idle time. An idle time of zero means never.
    pub limits: TimeLimits,
    pub worker: Option<Worker>,
    pub ingress: Ingress,
    /// From what a snapshot, a fork's source or a worker's parent has, or else from an open policy.
    pub egress: EgressChange,
    pub saving: SaveSettings,
    pub metadata: Metadata,
    pub env: Env,
}

/// Makes a sandbox ephemeral, and ends it with its parent.
#[derive(Debug, Clone)]
pub struct Worker {
    /// An id or a name.
    pub parent: String,
    /// Without this it gets no variables, secrets or header rules from its parent or its snapshot, and no memory, which may hold them.
    pub inherit_secrets: bool,
}

impl NewSandbox {
    /// Metadata is how an SDK that knows nothing of Hibernal asks for what its own API lacks.
    fn with_settings_from_metadata(mut self) -> Result<Self> {
        for (key, value) in &self.metadata {
            let Some(setting) = key.strip_prefix("hibernal.") else { continue };
            let unfit = |problem| Error::invalid(format!("metadata {key:?}: {problem}"));
            let duration = || parse_duration(value).map(Some).map_err(unfit);
            match setting {
                "name" => self.name = Some(value.clone()),
                "docker" => {
                    self.docker = value.trim().parse().map_err(|_| unfit("it is true or false".into()))?
                }
                "isolation" => self.isolation = Some(value.parse().map_err(unfit)?),
                "disk" => self.resources.disk = Some(value.parse().map_err(unfit)?),
                "idle" => (self.limits.idle, self.wake) = (duration()?, Wake::Always),
                "lifetime" => self.lifetime = duration()?,
                "max_age" => self.limits.max_age = duration()?,
                "save_interval" => self.saving.interval = duration()?,
                "max_lag" => self.saving.max_lag = duration()?,
                "leave_out" => {
                    let paths = value.split(',').map(str::trim).filter(|path| !path.is_empty());
                    self.saving.leave_out.extend(paths.map(Into::into));
                }
                "parent" => self.worker = Some(Worker { parent: value.clone(), inherit_secrets: false }),
                _ => {
                    return Err(unfit(
                        "no such setting; there are name, disk, docker, isolation, idle, lifetime, max_age, parent, \
                         save_interval, max_lag and leave_out".into(),
                    ));
                }
            }
        }
        Ok(self)
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.name.as_deref().map(admission::check_name).transpose()?;
        admission::check_metadata(self.metadata.iter())?;
        admission::check_exec(&[], &self.env)?;
        admission::check_ports(&self.ingress.public_ports)?;
        require(self.ingress.https_ports.len() <= 256 && !self.ingress.https_ports.contains(&0), || {
            "at most 256 ports can speak HTTPS, and there is no port 0".into()
        })?;
        admission::check_limits(self.limits)?;
        admission::check_saving(&self.saving)?;
        self.timeout.into_iter().chain(self.lifetime).try_for_each(admission::check_span)?;
        let fits_header = |host: &str| host.len() <= 255 && host.bytes().all(|byte| byte.is_ascii_graphic());
        require(self.ingress.host_header.as_deref().is_none_or(fits_header), || "that is no host name".into())
    }

    pub(crate) fn may_inherit(&self) -> bool {
        self.worker.as_ref().is_none_or(|worker| worker.inherit_secrets)
    }
}

impl Engine {
    /// Checks a request, and fills in the team's and the server's defaults.
    pub(crate) fn admit(&self, caller: &Caller, new: NewSandbox) -> Result<NewSandbox> {
        let mut new = new.with_settings_from_metadata()?;
        new.check()?;
        if new.docker && new.template == crate::BASE_TEMPLATE {
            new.template = crate::DOCKER_TEMPLATE.into();
        }
        if new.docker || new.template == crate::DOCKER_TEMPLATE {
            self.require_docker_allowed()?;
        }
        self.check_can_hold(&new.saving)?;
        new.limits = self.grant_limits(&caller.team, new.limits, new.wake)?;
        Ok(new)
    }
}
