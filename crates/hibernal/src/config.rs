//! The server's settings. Each is declared once, and is a flag, a `HIBERNAL_*` variable and a key of the file.

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, CommandFactory, FromArgMatches, ValueHint};
use hibernal_api::Certificate;
use hibernal_engine::image::PrivateHosts;
use hibernal_engine::model::{Destination, Isolation, Policy, Size};
use hibernal_engine::{
    Bounds, ClusterSettings, HostFolders, PrivateRanges, Programs, Retention, Settings, StoreSettings,
    is_public, parse_duration,
};

use crate::client::{API_KEY_VARIABLE, DEFAULT_ADDRESS, Location, variable};
use crate::log::Log;
use crate::{Arguments, Command};

const TLS_ADDRESS: &str = "0.0.0.0:443";

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// A TOML file whose keys are these flags' names. Flags win over variables, and both over the file
    #[arg(long, env = "HIBERNAL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to serve every API
    #[arg(long, env = "HIBERNAL_LISTEN", value_name = "ADDR", default_value = DEFAULT_ADDRESS)]
    listen: String,
    #[command(flatten)]
    log: Log,
    /// Keep the catalog in PostgreSQL: postgres://USER:PASSWORD@HOST:PORT/DATABASE [default: in the data directory]
    #[arg(long, env = "HIBERNAL_CATALOG", value_name = "URL", hide_env_values = true)]
    catalog: Option<String>,
    /// Be a node of the cluster of this name. It needs --catalog, --store, --node-ip, Kubernetes and "hibernal supervise"
    #[arg(long, env = "HIBERNAL_CLUSTER", value_name = "NAME")]
    cluster: Option<String>,
    /// The address at which the cluster's other nodes reach this one
    #[arg(long, env = "HIBERNAL_NODE_IP", value_name = "IP")]
    node_ip: Option<IpAddr>,
    /// The port at which they do
    #[arg(long, env = "HIBERNAL_NODE_PORT", value_name = "PORT", default_value_t = 8701)]
    node_port: u16,
    /// How long a node may be silent before its sandboxes are recovered on others. They freeze after 3/4 of it
    #[arg(long, env = "HIBERNAL_LEASE", value_name = "DURATION", value_parser = parse_duration, default_value = "20s")]
    lease: Duration,
    /// A certificate chain in PEM, for the API's name and *.<DOMAIN>. It is read again when it changes
    #[arg(long, env = "HIBERNAL_TLS_CERT", value_name = "FILE", value_hint = ValueHint::FilePath)]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, env = "HIBERNAL_TLS_KEY", value_name = "FILE", value_hint = ValueHint::FilePath)]
    tls_key: Option<PathBuf>,
    /// Where to serve every API with TLS and HTTP/2, besides --listen [default: 0.0.0.0:443, with a certificate]
    #[arg(long, env = "HIBERNAL_TLS_LISTEN", value_name = "ADDR")]
    tls_listen: Option<String>,
    /// A proxy in front serves TLS, so links have https and cookies are secure
    #[arg(
        long, env = "HIBERNAL_BEHIND_TLS", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1,
        default_value = "false", default_missing_value = "true", value_parser = BoolishValueParser::new(),
        hide_possible_values = true,
    )]
    behind_tls: bool,
    /// How long a connection may stay open before one of its requests has been let in
    #[arg(long, env = "HIBERNAL_HEADER_TIMEOUT", value_name = "DURATION", value_parser = parse_duration, default_value = "15s")]
    header_timeout: Duration,
    /// No sandbox or build reaches anything but these: addresses, CIDR ranges, names or *.names, perhaps with :PORT
    #[arg(long, env = "HIBERNAL_EGRESS_ALLOW", value_name = "RULE,...", value_delimiter = ',')]
    egress_allow: Vec<Destination>,
    /// No sandbox or build reaches these
    #[arg(long, env = "HIBERNAL_EGRESS_DENY", value_name = "RULE,...", value_delimiter = ',')]
    egress_deny: Vec<Destination>,
    /// Private addresses that sandboxes may reach like public ones
    #[arg(long, env = "HIBERNAL_ALLOW_PRIVATE", value_name = "CIDR,...")]
    allow_private: Option<PrivateRanges>,
    /// All of the sandboxes' TCP goes through this proxy, and all else is denied: http:// or socks5://[USER:PASSWORD@]HOST:PORT
    #[arg(long, env = "HIBERNAL_UPSTREAM_PROXY", value_name = "URL", hide_env_values = true)]
    upstream_proxy: Option<String>,
    /// The most sandboxes that run at once; idle ones are paused to make room [default: no limit]
    #[arg(long, env = "HIBERNAL_MAX_RUNNING", value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    max_running: Option<u32>,
    /// With less memory available, a sandbox starts only if idle ones can be hibernated [default: 128MiB]
    #[arg(long, env = "HIBERNAL_MIN_FREE_MEMORY", value_name = "SIZE")]
    min_free_memory: Option<Size>,
    /// Ports are reached as <port>-<id>.<DOMAIN> [default: localhost and the port of --tls-listen or --listen]
    #[arg(long, env = "HIBERNAL_DOMAIN")]
    domain: Option<String>,
    /// The CPUs of a sandbox that asks for no number [default: 2]
    #[arg(long, env = "HIBERNAL_DEFAULT_CPUS", value_name = "COUNT")]
    default_cpus: Option<u32>,
    /// The memory of a sandbox that asks for no size [default: 1GiB]
    #[arg(long, env = "HIBERNAL_DEFAULT_MEMORY", value_name = "SIZE")]
    default_memory: Option<Size>,
    /// The disk of a sandbox that asks for no size [default: 10GiB]
    #[arg(long, env = "HIBERNAL_DEFAULT_DISK", value_name = "SIZE")]
    default_disk: Option<Size>,
    /// When a sandbox that wakes on access and asks for no idle time is paused, or "off" [default: 5min]
    #[arg(long, env = "HIBERNAL_DEFAULT_IDLE", value_name = "DURATION", value_parser = parse_duration)]
    default_idle: Option<Duration>,
    /// How long a paused sandbox stays in RAM before its memory goes to disk [default: 60s]
    #[arg(long, env = "HIBERNAL_HIBERNATE_AFTER", value_name = "DURATION", value_parser = parse_duration)]
    hibernate_after: Option<Duration>,
    /// With less memory available, paused sandboxes go to disk early [default: a tenth of the host's]
    #[arg(long, env = "HIBERNAL_MEMORY_RESERVE", value_name = "SIZE")]
    memory_reserve: Option<Size>,
    /// The isolation of a sandbox that asks for none: container, gvisor or microvm [default: --min-isolation]
    #[arg(long, env = "HIBERNAL_DEFAULT_ISOLATION", value_name = "KIND")]
    default_isolation: Option<Isolation>,
    /// No sandbox starts, wakes or builds with a weaker isolation [default: container]
    #[arg(long, env = "HIBERNAL_MIN_ISOLATION", value_name = "KIND")]
    min_isolation: Option<Isolation>,
    #[command(flatten)]
    programs: ProgramOptions,
    /// rclone's program, for bucket mounts [default: the system's]
    #[arg(long, env = "HIBERNAL_RCLONE", value_name = "FILE", value_hint = ValueHint::FilePath)]
    rclone: Option<PathBuf>,
    /// Whether sandboxes may run Docker, which takes wider privileges [default: true]
    #[arg(long, env = "HIBERNAL_ALLOW_DOCKER", value_name = "BOOL", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    allow_docker: Option<bool>,
    /// Registries and buckets that may be used though their addresses are private, such as http://127.0.0.1:5000
    #[arg(long, env = "HIBERNAL_PRIVATE_HOSTS", value_name = "URL,...")]
    private_hosts: Option<PrivateHosts>,
    /// Folders that sandboxes may mount, and with :rw write to
    #[arg(long, env = "HIBERNAL_HOST_FOLDERS", value_name = "DIR[:rw],...")]
    host_folders: Option<HostFolders>,
    /// Variables for building the built-in templates, such as PIP_INDEX_URL, APT_SOURCE and DEBIAN_MIRROR
    #[arg(long, env = "HIBERNAL_BUILD_VARIABLES", value_name = "NAME=VALUE,...", value_delimiter = ',', value_parser = crate::lifecycle::pair)]
    build_variables: Vec<(String, String)>,
    /// How long one command of a template's build may run [default: 1h]
    #[arg(long, env = "HIBERNAL_STEP_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    step_timeout: Option<Duration>,
    /// The most processes and threads in one sandbox [default: 4096]
    #[arg(long, env = "HIBERNAL_PIDS", value_name = "COUNT", value_parser = clap::value_parser!(u32).range(16..=1 << 22))]
    pids: Option<u32>,
    /// How many booted sandboxes wait for each kind in recent use [default: 4]
    #[arg(long, env = "HIBERNAL_SPARES", value_name = "COUNT", value_parser = clap::value_parser!(u16).range(..=256))]
    spares: Option<u16>,
    /// How long a removed sandbox can be brought back [default: 24h]
    #[arg(long, env = "HIBERNAL_UNDELETE_PERIOD", value_name = "DURATION", value_parser = parse_duration)]
    undelete_period: Option<Duration>,
    /// A device for the pool, on which mkfs.btrfs has been run, instead of a loop file in the data directory
    #[arg(long, env = "HIBERNAL_POOL_DEVICE", value_name = "DEVICE", value_hint = ValueHint::FilePath)]
    pool_device: Option<PathBuf>,
    /// The most that the loop file may grow to [default: what the host has]
    #[arg(long, env = "HIBERNAL_POOL_MAX", value_name = "SIZE")]
    pool_max: Option<Size>,
    /// What the loop file leaves free on the host [default: 1GiB]
    #[arg(long, env = "HIBERNAL_HOST_RESERVE", value_name = "SIZE")]
    host_reserve: Option<Size>,
    /// Where saves go: s3://BUCKET/PREFIX, gs://, az:// or file:///PATH. Without one, a lost host loses its sandboxes
    #[arg(long, env = "HIBERNAL_STORE", value_name = "URL")]
    store: Option<String>,
    /// Encrypt all in a new store under the master key, without which nothing can then be recovered
    #[arg(
        long, env = "HIBERNAL_ENCRYPT_STORE", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1,
        default_value = "false", default_missing_value = "true", value_parser = BoolishValueParser::new(),
        hide_possible_values = true,
    )]
    encrypt_store: bool,
    /// How often a sandbox that writes is saved, unless it asks otherwise [default: 2s]
    #[arg(long, env = "HIBERNAL_SAVE_INTERVAL", value_name = "DURATION", value_parser = parse_duration)]
    save_interval: Option<Duration>,
    /// A sandbox is held while its oldest unsaved write is older, unless it asks otherwise [default: off]
    #[arg(long, env = "HIBERNAL_MAX_LAG", value_name = "DURATION", value_parser = parse_duration)]
    max_lag: Option<Duration>,
    /// A sandbox that has been hibernated or stopped this long leaves the pool [default: off]
    #[arg(long, env = "HIBERNAL_ARCHIVE_AFTER", value_name = "DURATION", value_parser = parse_duration)]
    archive_after: Option<Duration>,
    /// Which past saves are kept, as AGE/EVERY, or "off" [default: 10min/all,2h/1min,2d/1h,30d/1d]
    #[arg(long, env = "HIBERNAL_KEEP_SAVES", value_name = "RULES")]
    keep_saves: Option<Retention>,
    /// How long data that no save needs stays in the store [default: 2h]
    #[arg(long, env = "HIBERNAL_GC_GRACE", value_name = "DURATION", value_parser = parse_duration)]
    gc_grace: Option<Duration>,
    /// How often the meters are saved to the store [default: 5min]
    #[arg(long, env = "HIBERNAL_USAGE_INTERVAL", value_name = "DURATION", value_parser = parse_duration)]
    usage_interval: Option<Duration>,
    /// The rate card by which usage is priced [default: the one that "hibernal cost example" prints]
    #[arg(long, env = "HIBERNAL_RATES", value_name = "FILE", value_hint = ValueHint::FilePath)]
    rates: Option<PathBuf>,
    /// Make sandboxes from E2B's SDKs pause at their timeout and wake on access, instead of being killed
    #[arg(
        long, env = "HIBERNAL_E2B_PERSIST", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1,
        default_value = "false", default_missing_value = "true", value_parser = BoolishValueParser::new(),
        hide_possible_values = true,
    )]
    e2b_persist: bool,
}

/// `doctor` takes these too.
#[derive(Debug, Args)]
pub(crate) struct ProgramOptions {
    /// CRIU's program [default: the one beside this program, or else the system's]
    #[arg(long, env = "HIBERNAL_CRIU", value_name = "FILE", value_hint = ValueHint::FilePath)]
    criu: Option<PathBuf>,
    /// gVisor's program [default: the system's]
    #[arg(long, env = "HIBERNAL_RUNSC", value_name = "FILE", value_hint = ValueHint::FilePath)]
    runsc: Option<PathBuf>,
    /// QEMU's program, for microvms [default: the system's qemu-system-x86_64]
    #[arg(long, env = "HIBERNAL_QEMU", value_name = "FILE", value_hint = ValueHint::FilePath)]
    qemu: Option<PathBuf>,
    /// The kernel of microvms. Modules for ROOT/boot/vmlinuz-RELEASE are taken from ROOT/lib/modules [default: the newest in /boot]
    #[arg(long, env = "HIBERNAL_VM_KERNEL", value_name = "FILE", value_hint = ValueHint::FilePath)]
    vm_kernel: Option<PathBuf>,
    /// Run microvms on an emulated CPU and not on KVM. That is far slower, and QEMU does not count it as a security boundary
    #[arg(
        long, env = "HIBERNAL_EMULATE_VMS", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1,
        default_value = "false", default_missing_value = "true", value_parser = BoolishValueParser::new(),
        hide_possible_values = true,
    )]
    emulate_vms: bool,
}

impl ProgramOptions {
    pub(crate) fn resolve(self) -> Programs {
        let usual = hibernal_engine::default_programs();
        Programs {
            criu: self.criu.unwrap_or(usual.criu),
            runsc: self.runsc.unwrap_or(usual.runsc),
            qemu: self.qemu.unwrap_or(usual.qemu),
            vm_kernel: self.vm_kernel,
            emulates_vms: self.emulate_vms,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Config {
    pub(crate) log: Log,
    pub(crate) listen: String,
    /// Where to serve with TLS.
    pub(crate) tls: Option<(String, Certificate)>,
    pub(crate) behind_tls: bool,
    pub(crate) header_timeout: Duration,
    pub(crate) domain: Option<String>,
    pub(crate) e2b_persist: bool,
    pub(crate) engine: Settings,
}

pub(crate) fn resolve(options: Options, location: Location) -> Result<Config> {
    let (options, location) = match &options.config {
        Some(path) => {
            with_file(path).with_context(|| format!("cannot use the settings in {}", path.display()))?
        }
        None => (options, location),
    };
    let is_host = |domain: &String| {
        !domain.is_empty() && domain.chars().all(|c| c.is_ascii_alphanumeric() || ".-:".contains(c))
    };
    ensure!(
        options.domain.iter().all(is_host),
        "the domain is a bare host name, such as sandboxes.example.com:8700"
    );
    let tls = match (options.tls_cert, options.tls_key, options.tls_listen) {
        (Some(chain), Some(key), address) => {
            Some((address.unwrap_or(TLS_ADDRESS.into()), Certificate::open(chain, key)?))
        }
        (None, None, None) => None,
        _ => bail!("TLS needs both --tls-cert and --tls-key"),
    };
    let patience = options.header_timeout;
    ensure!(
        !patience.is_zero() && patience <= Duration::from_hours(1),
        "--header-timeout is above zero, and at most an hour"
    );
    // Parsed here, since clap would repeat a password in its complaint.
    let upstream = options.upstream_proxy.map(|url| url.parse()).transpose().map_err(anyhow::Error::msg)?;
    let catalog = options.catalog.filter(|url| !url.trim().is_empty()).map(|url| url.parse()).transpose()?;
    let cluster = match (options.cluster, options.node_ip) {
        (Some(name), Some(ip)) => {
            Some(ClusterSettings { name, address: (ip, options.node_port).into(), lease: options.lease })
        }
        (None, None) => None,
        _ => bail!("--cluster and --node-ip go together"),
    };
    let ceiling = Policy::of_lists(options.egress_allow, options.egress_deny);
    if let Some(Ok(api)) = variable("KUBERNETES_SERVICE_HOST").map(|host| host.parse::<Ipv4Addr>()) {
        ensure!(
            !is_public(api.into()) || !ceiling.allows(api, 443, None),
            "this cluster's Services have public addresses, such as {api}, so sandboxes would reach them; add their \
             range to --egress-deny"
        );
    }
    let min_isolation = options.min_isolation.unwrap_or_default();
    ensure!(
        options.default_isolation.is_none_or(|default| default >= min_isolation),
        "--default-isolation is weaker than --min-isolation"
    );
    let mut engine = Settings::new(location.data_dir);
    let defaults = &mut engine.default_resources;
    defaults.cpus = options.default_cpus.unwrap_or(defaults.cpus);
    defaults.memory = options.default_memory.unwrap_or(defaults.memory);
    defaults.disk = options.default_disk.unwrap_or(defaults.disk);
    let store = StoreSettings {
        url: options
            .store
            .map(|url| url.trim().trim_end_matches('/').to_owned())
            .filter(|url| !url.is_empty()),
        encrypts: options.encrypt_store,
        interval: options.save_interval.unwrap_or(engine.store.interval),
        max_lag: options.max_lag.unwrap_or(engine.store.max_lag),
        archive_after: options.archive_after.unwrap_or(engine.store.archive_after),
        retention: options.keep_saves.unwrap_or_default(),
        grace: options.gc_grace.unwrap_or(engine.store.grace),
        usage_interval: options.usage_interval.unwrap_or(engine.store.usage_interval),
    };
    let engine = Settings {
        store,
        catalog,
        cluster,
        rates: options.rates.as_deref().map(crate::cost::rates::read).transpose()?,
        // Not flags, since every user of the machine can read those.
        master_key: crate::client::variable("HIBERNAL_MASTER_KEY"),
        admin_key: crate::client::variable(API_KEY_VARIABLE),
        default_idle: options.default_idle.unwrap_or(engine.default_idle),
        hibernate_after: options.hibernate_after.unwrap_or(engine.hibernate_after),
        memory_reserve: options.memory_reserve,
        min_free_memory: options.min_free_memory.unwrap_or(engine.min_free_memory),
        max_running: options.max_running.map(|most| most as usize),
        egress: Bounds { ceiling, private: options.allow_private.unwrap_or_default(), upstream },
        default_isolation: options.default_isolation.unwrap_or(min_isolation),
        min_isolation,
        programs: options.programs.resolve(),
        rclone: options.rclone.unwrap_or(engine.rclone),
        allows_docker: options.allow_docker.unwrap_or(engine.allows_docker),
        private_hosts: options.private_hosts.unwrap_or_default(),
        host_folders: options.host_folders.unwrap_or_default(),
        build_variables: options.build_variables.into_iter().collect(),
        step_timeout: options.step_timeout.unwrap_or(engine.step_timeout),
        pids: options.pids.unwrap_or(engine.pids),
        spares: options.spares.map_or(engine.spares, usize::from),
        undelete_period: options.undelete_period.unwrap_or(engine.undelete_period),
        pool_device: options.pool_device,
        pool_max: options.pool_max,
        host_reserve: options.host_reserve.unwrap_or(engine.host_reserve),
        ..engine
    };
    Ok(Config {
        log: options.log,
        listen: options.listen,
        tls,
        behind_tls: options.behind_tls,
        header_timeout: patience,
        domain: options.domain,
        e2b_persist: options.e2b_persist,
        engine,
    })
}

/// Parses the command line again, with the file's values as the defaults.
fn with_file(path: &Path) -> Result<(Options, Location)> {
    let mut command = Arguments::command();
    for (key, value) in read_table(path)? {
        let id = key.replace('-', "_");
        let serve = command.find_subcommand("serve").into_iter().flat_map(clap::Command::get_arguments);
        let known: Vec<_> =
            command.get_arguments().chain(serve).filter(|flag| flag.get_id() != "config").collect();
        let Some(flag) = known.iter().find(|flag| flag.get_id() == &id) else {
            let names: Vec<_> = known.iter().map(|flag| flag.get_id().as_str()).collect();
            bail!("{key:?} is no setting; there are {}", names.join(", "));
        };
        let is_list = flag.get_value_names().unwrap_or_default().iter().any(|name| name.ends_with(",..."));
        let text = match value {
            toml::Value::String(text) => text,
            toml::Value::Array(items) if is_list && items.iter().all(toml::Value::is_str) => {
                items.iter().filter_map(toml::Value::as_str).collect::<Vec<_>>().join(",")
            }
            toml::Value::Array(_) | toml::Value::Table(_) => bail!("{key} takes a single value"),
            other => other.to_string(),
        };
        let value = match flag.get_value_hint() {
            ValueHint::DirPath | ValueHint::FilePath if !text.is_empty() => {
                path.with_file_name("").join(text).into()
            }
            _ => std::ffi::OsString::from(text),
        };
        let is_global = flag.is_global_set();
        let set = |command: clap::Command| command.mut_arg(&id, |flag| flag.default_value(&value));
        command = if is_global { set(command) } else { command.mut_subcommand("serve", set) };
    }
    let parsed = command.try_get_matches().and_then(|matches| Arguments::from_arg_matches(&matches));
    let first_line = |error: clap::Error| {
        anyhow!("{}", error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
    };
    match parsed.map_err(first_line)? {
        Arguments { command: Command::Serve(options), location } => Ok((*options, location)),
        _ => bail!("only the server has a settings file"),
    }
}

fn read_table(path: &Path) -> Result<toml::Table> {
    let text = crate::text_file::read(path)?;
    // The parser's own complaint quotes the line, which may hold a password.
    text.parse().map_err(|error: toml::de::Error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        anyhow!("line {}: {}", 1 + before.filter(|byte| *byte == b'\n').count(), error.message())
    })
}
