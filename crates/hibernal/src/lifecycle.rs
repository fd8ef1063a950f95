//! Commands that make, change and end sandboxes.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand, ValueEnum};
use hibernal_api::wire::{
    BulkPause, BulkRemoval, Deadline, Hold, Link, NewLink, NewSandbox, OnDeadline, Pause, Port, Problem,
    Resize, Resume, Sandbox, Seconds, Settings, Worker,
};
use hibernal_engine::model::{Depth, Size};
use hibernal_engine::parse_duration;
use reqwest::{Method, RequestBuilder};

use crate::bulk::Many;
use crate::client::{self, Call, Client, Refused};
use crate::operations::Once;
use crate::saves::Saving;
use crate::security::Egress;
use crate::volumes::Mounts;
use crate::{builds, print};

const EPHEMERAL_LIFETIME: Seconds = Seconds(Duration::from_hours(1));

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Create a sandbox and print its id
    Create(Box<Create>),
    /// Put sandboxes to sleep
    Pause {
        #[command(flatten)]
        targets: Many,
        /// How deeply
        #[arg(long, value_enum, default_value = "frozen")]
        to: Sleep,
    },
    /// Wake sandboxes
    Resume {
        #[command(flatten)]
        targets: Targets,
        /// Boot from the disk even though the processes were kept
        #[arg(long)]
        no_memory: bool,
    },
    /// Change a sandbox's limits
    Resize {
        id: String,
        #[command(flatten)]
        sizes: Sizes,
    },
    /// Set a sandbox's deadline, or clear it
    Deadline {
        id: String,
        /// From now, such as 10min
        #[arg(value_parser = seconds, required_unless_present = "clear")]
        timeout: Option<Seconds>,
        #[arg(long, conflicts_with = "timeout")]
        clear: bool,
        /// What happens at the deadline
        #[arg(long, value_enum, value_name = "ACTION")]
        on_deadline: Option<Action>,
    },
    /// Change when a sandbox sleeps, wakes and is removed, and how it is saved
    Set {
        id: String,
        #[command(flatten)]
        limits: Limits,
        #[command(flatten)]
        saving: Saving,
        /// Leave no path out any more
        #[arg(long, conflicts_with = "leave_out")]
        save_all: bool,
        /// Whether a command, a file call or a request to a port wakes it
        #[arg(long, value_name = "BOOL")]
        wake_on_access: Option<bool>,
    },
    /// Keep a sandbox from sleeping for idleness; the same command works inside one, without the id
    KeepAwake {
        id: String,
        /// From now, or "off"
        #[arg(value_parser = seconds)]
        duration: Seconds,
    },
    /// Print the URL of a sandbox's port
    Port {
        id: String,
        port: u16,
        /// Let anyone who has the URL reach it
        #[arg(long)]
        publish: bool,
        /// Make it need the API key again
        #[arg(long, conflicts_with = "publish")]
        unpublish: bool,
        /// Print a link that needs no key, and lasts this long
        #[arg(long, value_name = "DURATION", value_parser = seconds, conflicts_with_all = ["publish", "unpublish"])]
        link: Option<Seconds>,
    },
    /// Remove sandboxes; for a day, undelete can bring them back
    Rm {
        #[command(flatten)]
        targets: Many,
        /// Delete their disks now
        #[arg(long)]
        purge: bool,
    },
    /// Bring removed sandboxes back, stopped
    Undelete(Targets),
}

#[derive(Debug, Args)]
pub(crate) struct Create {
    #[command(flatten)]
    once: Once,
    /// A template, a snapshot, or SANDBOX@POINT with a save or a time [default: base]
    #[arg(long, short)]
    template: Option<String>,
    /// Run dockerd in it, on the docker template unless another is given; only a microvm can then hibernate
    #[arg(long)]
    docker: bool,
    /// What stands between it and the host: container, gvisor or microvm [default: a snapshot's, or the server's]
    #[arg(long, value_name = "KIND")]
    isolation: Option<hibernal_engine::model::Isolation>,
    #[command(flatten)]
    mounts: Mounts,
    /// A name that can be used instead of the id
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    sizes: Sizes,
    #[command(flatten)]
    mortality: Mortality,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    saving: Saving,
    /// Set a deadline this far ahead
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    timeout: Option<Seconds>,
    /// What happens at the deadline [default: pause]
    #[arg(long, value_enum, value_name = "ACTION")]
    on_deadline: Option<Action>,
    /// Keep a sleeping sandbox asleep until it is resumed
    #[arg(long)]
    no_wake: bool,
    /// Cut the sandbox off from the internet
    #[arg(long, conflicts_with_all = ["allow", "deny"])]
    no_outbound: bool,
    #[command(flatten)]
    egress: Egress,
    /// Let anyone who has its URL reach this port
    #[arg(long, value_name = "PORT")]
    publish: Vec<u16>,
    /// A variable for every command
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    /// A label by which to find the sandbox
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
}

#[derive(Debug, Args)]
pub(crate) struct Mortality {
    /// Purge the sandbox after its lifetime, or as soon as it is removed
    #[arg(long)]
    ephemeral: bool,
    /// Implies --ephemeral [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    lifetime: Option<Seconds>,
    /// Make it a worker: ephemeral, and ended with this sandbox
    #[arg(long, value_name = "ID")]
    parent: Option<String>,
    /// Give the worker its parent's variables and secrets, and memory where there is any
    #[arg(long, requires = "parent")]
    inherit_secrets: bool,
}

#[derive(Debug, Args)]
pub(crate) struct Limits {
    /// Pause the sandbox after this long without activity, or "off"
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    idle: Option<Seconds>,
    /// Remove it once it has slept this long, or "off"
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    retention: Option<Seconds>,
    /// Remove it this long after it was made, or "off"
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    max_age: Option<Seconds>,
}

#[derive(Debug, Args)]
pub(crate) struct Sizes {
    #[arg(long, value_name = "COUNT")]
    pub(crate) cpus: Option<u32>,
    /// Such as 512MiB
    #[arg(long, value_name = "SIZE")]
    pub(crate) memory: Option<Size>,
    /// Such as 10GiB
    #[arg(long, value_name = "SIZE")]
    pub(crate) disk: Option<Size>,
}

#[derive(Debug, Args)]
pub(crate) struct Targets {
    /// Ids or names
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub(crate) enum Sleep {
    /// Keep the processes, in RAM
    Frozen,
    /// Keep the processes, on disk
    Hibernated,
    /// Keep only the files
    Stopped,
    /// Keep processes and files, in the store alone
    Archived,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub(crate) enum Action {
    Pause,
    Stop,
    Remove,
}

impl From<Action> for OnDeadline {
    fn from(action: Action) -> Self {
        match action {
            Action::Pause => Self::Pause,
            Action::Stop => Self::Stop,
            Action::Remove => Self::Remove,
        }
    }
}

pub(crate) fn seconds(text: &str) -> Result<Seconds, String> {
    parse_duration(text).map(Seconds)
}

pub(crate) fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("it has no \"=\"")
}

impl Targets {
    async fn each(self, request: impl Fn(&str) -> RequestBuilder) -> Result<()> {
        client::each(&self.ids, request).await
    }
}

impl Mortality {
    pub(crate) fn split(self) -> (Option<Seconds>, Option<Worker>) {
        let worker = self.parent.map(|parent| Worker { parent, inherit_secrets: self.inherit_secrets });
        (self.lifetime.or(self.ephemeral.then_some(EPHEMERAL_LIFETIME)), worker)
    }
}

impl Create {
    fn request(self) -> NewSandbox {
        let (lifetime_seconds, worker) = self.mortality.split();
        let unless_off = |limit: Option<Seconds>| limit.filter(|seconds| !seconds.0.is_zero());
        NewSandbox {
            template: self.template,
            docker: self.docker,
            isolation: self.isolation,
            mounts: self.mounts.request(),
            name: self.name,
            cpus: self.sizes.cpus,
            memory_bytes: self.sizes.memory,
            disk_bytes: self.sizes.disk,
            timeout_seconds: self.timeout,
            on_deadline: self.on_deadline.map(Into::into),
            wake_on_access: Some(!self.no_wake),
            lifetime_seconds,
            worker,
            idle_seconds: self.limits.idle,
            retention_seconds: unless_off(self.limits.retention),
            max_age_seconds: unless_off(self.limits.max_age),
            save_interval_seconds: self.saving.save_interval,
            max_lag_seconds: self.saving.max_lag,
            leave_out: self.saving.leave_out.into_iter().collect(),
            outbound: Some(!self.no_outbound),
            network: self.egress.request(),
            https_ports: Default::default(),
            public_ports: self.publish.into_iter().collect(),
            metadata: self.metadata.into_iter().collect(),
            env: self.env.into_iter().collect(),
        }
    }
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let act = |id: &str, verb| client.post(&["sandboxes", id, verb]);
        match self {
            Self::Create(create) => {
                let (once, wanted) = (create.once.clone(), create.request());
                let create = || {
                    print::patiently(
                        "Creating",
                        once.apply(client.post(&["sandboxes"])).json(&wanted).fetch::<Sandbox>(),
                    )
                };
                let made = match create().await {
                    Err(error) if Refused::has_code(&error, Problem::BUILDING) => {
                        builds::follow_first_use(client).await?;
                        create().await
                    }
                    made => made,
                };
                print::line(made?.id)
            }
            Self::Pause { targets, to } => {
                let to = Some(match to {
                    Sleep::Frozen => Depth::Frozen,
                    Sleep::Hibernated => Depth::Hibernated,
                    Sleep::Stopped => Depth::Stopped,
                    Sleep::Archived => Depth::Archived,
                });
                let for_all = |select, dry_run| {
                    client.post(&["bulk", "pause"]).json(&BulkPause { select, to, dry_run })
                };
                targets.each(|id| act(id, "pause").json(&Pause { to }), for_all).await
            }
            Self::Resume { targets, no_memory } => {
                let resume = Resume { discard_memory: no_memory, ..Resume::default() };
                client::each_with(&targets.ids, async |id| {
                    client.showing_download(id, act(id, "resume").json(&resume).call()).await
                })
                .await
            }
            Self::Resize { id, sizes: Sizes { cpus, memory, disk } } => {
                ensure!(cpus.is_some() || memory.or(disk).is_some(), "give --cpus, --memory or --disk");
                act(&id, "resize")
                    .json(&Resize { cpus, memory_bytes: memory, disk_bytes: disk })
                    .call()
                    .await
                    .map(drop)
            }
            Self::Deadline { id, timeout, on_deadline, .. } => {
                let deadline =
                    Deadline { timeout_seconds: timeout, on_deadline: on_deadline.map(Into::into) };
                client.put(&["sandboxes", &id, "deadline"]).json(&deadline).call().await.map(drop)
            }
            Self::Set {
                id,
                limits: Limits { idle, retention, max_age },
                saving,
                save_all,
                wake_on_access,
            } => {
                let settings = Settings {
                    metadata: None,
                    idle_seconds: idle,
                    retention_seconds: retention,
                    max_age_seconds: max_age,
                    wake_on_access,
                    save_interval_seconds: saving.save_interval,
                    max_lag_seconds: saving.max_lag,
                    leave_out: (save_all || !saving.leave_out.is_empty())
                        .then(|| saving.leave_out.into_iter().collect()),
                };
                client.request(Method::PATCH, &["sandboxes", &id]).json(&settings).call().await.map(drop)
            }
            Self::KeepAwake { id, duration } => client
                .put(&["sandboxes", &id, "hold"])
                .json(&Hold { seconds: duration })
                .call()
                .await
                .map(drop),
            Self::Port { id, port, link: Some(expires_after_seconds), .. } => {
                let request = client.post(&["sandboxes", &id, "ports", &port.to_string(), "links"]);
                print::line(request.json(&NewLink { expires_after_seconds }).fetch::<Link>().await?.url)
            }
            Self::Port { id, port, publish, unpublish, .. } => {
                let path = ["sandboxes", &id, "ports", &port.to_string()];
                let request = match (publish, unpublish) {
                    (true, _) => client.put(&path),
                    (_, true) => client.delete(&path),
                    _ => client.get(&path),
                };
                print::line(request.fetch::<Port>().await?.url)
            }
            Self::Rm { targets, purge } => {
                let for_all = |select, dry_run| {
                    client.post(&["bulk", "remove"]).json(&BulkRemoval { select, purge, dry_run })
                };
                targets.each(|id| client.delete(&["sandboxes", id]).query(&[("purge", purge)]), for_all).await
            }
            Self::Undelete(targets) => targets.each(|id| act(id, "undelete")).await,
        }
    }
}
