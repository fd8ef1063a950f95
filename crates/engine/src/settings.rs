//! What an operator decides.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use hibernal_cost::RateCard;
use hibernal_image::PrivateHosts;
use hibernal_protocol::Env;

use crate::model::{Isolation, Resources, Size};
use crate::{Bounds, Database, HostFolders, Programs, Retention};

#[derive(Debug, Clone)]
pub struct Settings {
    pub data_directory: PathBuf,
    /// Without one, the catalog is a file in the data directory.
    pub catalog: Option<Database>,
    pub cluster: Option<ClusterSettings>,
    /// Replaces the admin key. Without it the server keeps the one it has, or makes one.
    pub admin_key: Option<String>,
    /// What a sandbox gets unless it asks, cut down to what the host has.
    pub default_resources: Resources,
    /// For a sandbox that wakes on access and asks for no idle time. Zero means never.
    pub default_idle: Duration,
    /// How long a sandbox stays frozen before its memory goes to disk.
    pub hibernate_after: Duration,
    /// With less available, frozen sandboxes are hibernated early. A tenth of the host's by default.
    pub memory_reserve: Option<Size>,
    /// With less available, no sandbox starts unless idle ones can make way.
    pub min_free_memory: Size,
    pub max_running: Option<usize>,
    pub egress: Bounds,
    /// For a sandbox that asks for none, and has none from a snapshot.
    pub default_isolation: Isolation,
    pub min_isolation: Isolation,
    pub programs: Programs,
    pub rclone: PathBuf,
    pub allows_docker: bool,
    /// Registries and buckets that may be reached although their addresses are private.
    pub private_hosts: PrivateHosts,
    pub host_folders: HostFolders,
    /// For the steps of built-in templates.
    pub build_variables: Env,
    /// For each command of a build.
    pub step_timeout: Duration,
    pub pids: u32,
    /// How many booted sandboxes wait for each recently used kind.
    pub spares: usize,
    pub undelete_period: Duration,
    pub pool_device: Option<PathBuf>,
    pub pool_max: Option<Size>,
    pub host_reserve: Size,
    /// For a new data directory, in the form that `master.key` has.
    pub master_key: Option<String>,
    pub store: StoreSettings,
    /// Without one, reports are priced by the example.
    pub rates: Option<RateCard>,
}

#[derive(Debug, Clone)]
pub struct ClusterSettings {
    /// Its Leases are named for it.
    pub name: String,
    /// Where this node serves the others.
    pub address: SocketAddr,
    /// How long a node may be silent before it is given up for lost.
    pub lease: Duration,
}

#[derive(Debug, Clone)]
pub struct StoreSettings {
    pub url: Option<String>,
    /// For a new store. One that is encrypted stays so.
    pub encrypts: bool,
    /// This and `max_lag` are for sandboxes that set none of their own.
    pub interval: Duration,
    /// Zero is off, here and for `archive_after`.
    pub max_lag: Duration,
    pub archive_after: Duration,
    pub retention: Retention,
    /// How long unused data stays in the store. It is collected twice in that time.
    pub grace: Duration,
    /// How often the meters go to the store.
    pub usage_interval: Duration,
}

impl Default for StoreSettings {
    fn default() -> Self {
        Self {
            url: None,
            encrypts: false,
            interval: Duration::from_secs(2),
            max_lag: Duration::ZERO,
            archive_after: Duration::ZERO,
            retention: Retention::default(),
            grace: Duration::from_hours(2),
            usage_interval: Duration::from_mins(5),
        }
    }
}

impl Settings {
    pub(crate) fn check_cluster(&self) -> anyhow::Result<()> {
        let Some(ClusterSettings { name, address, lease }) = &self.cluster else { return Ok(()) };
        ensure!(self.catalog.is_some() && self.store.url.is_some(), "a cluster needs --catalog and --store");
        ensure!(
            self.master_key.is_some() && self.admin_key.is_some(),
            "a cluster's nodes need the same HIBERNAL_MASTER_KEY and HIBERNAL_API_KEY"
        );
        let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        ensure!(
            is_plain && (1..=63).contains(&name.len()) && name.trim_matches('-') == name,
            "a cluster's name has up to 63 lower-case letters and digits, with hyphens between them"
        );
        ensure!(
            !address.ip().is_unspecified() && address.port() != 0,
            "other nodes cannot reach this one at {address}"
        );
        ensure!(
            (4..=3600).contains(&lease.as_secs()) && lease.subsec_nanos() == 0,
            "--lease is in whole seconds, from 4 s to an hour"
        );
        Ok(())
    }

    pub fn new(data_directory: PathBuf) -> Self {
        Self {
            data_directory,
            catalog: None,
            cluster: None,
            admin_key: None,
            default_resources: Resources { cpus: 2, memory: Size::gib(1), disk: Size::gib(10) },
            default_idle: Duration::from_mins(5),
            hibernate_after: Duration::from_secs(60),
            memory_reserve: None,
            min_free_memory: Size::mib(128),
            max_running: None,
            egress: Bounds::default(),
            default_isolation: Isolation::Container,
            min_isolation: Isolation::Container,
            programs: default_programs(),
            rclone: "rclone".into(),
            allows_docker: true,
            private_hosts: PrivateHosts::default(),
            host_folders: HostFolders::default(),
            build_variables: Env::new(),
            step_timeout: Duration::from_hours(1),
            pids: 4096,
            spares: 4,
            undelete_period: Duration::from_hours(24),
            pool_device: None,
            pool_max: None,
            host_reserve: Size::gib(1),
            master_key: None,
            store: StoreSettings::default(),
            rates: None,
        }
    }
}

/// CRIU is the one beside this program, where a build or a package puts it, or else the system's.
pub fn default_programs() -> Programs {
    let beside = std::env::current_exe().map(|program| program.with_file_name("criu"));
    Programs {
        criu: beside.ok().filter(|path| path.is_file()).unwrap_or_else(|| "criu".into()),
        runsc: "runsc".into(),
        qemu: "qemu-system-x86_64".into(),
        vm_kernel: None,
        emulates_vms: false,
    }
}

/// Zero can also be written `off`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(if text.trim() == "off" { "0s" } else { text.trim() })
        .map_err(|_| format!("{text:?} is not a duration with a unit, such as 90s, 10min or 1.5h"))
}
