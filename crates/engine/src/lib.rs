//! The rules of Hibernal: lifecycle, policies, commands and events. It knows no HTTP and makes no mounts.

mod activity;
mod admission;
mod boot;
mod buckets;
mod build;
mod cache;
mod capacity;
mod cluster;
mod crash;
mod create;
mod data_directory;
mod disk_image;
mod docker;
pub mod doctor;
mod egress;
mod error;
mod gate;
mod guest;
mod handover;
mod hibernator;
mod import;
mod isolation;
mod janitor;
mod keys;
mod locks;
mod meters;
mod mounts;
mod registry;
mod requests;
mod rest;
mod sandbox;
mod schedule;
mod settings;
mod snapshots;
mod spares;
mod startup;
mod store;
mod subvolumes;
mod teams;
mod telemetry;
mod templates;
mod volumes;
mod warm;

use std::sync::Arc;
use std::time::Duration;

use hibernal_catalog::Catalog;
pub use hibernal_catalog::{Cursor, Database, Filter, model};
pub use hibernal_cost as cost;
use hibernal_disk::Pool;
pub use hibernal_disk::{Attributes, Diff, Difference, Facts};
pub use hibernal_image as image;
use hibernal_net::Network;
pub use hibernal_net::{Bounds, PrivateRanges, Upstream, is_public, tls};
pub use hibernal_protocol as protocol;
pub use hibernal_runtime::Programs;
use hibernal_runtime::Runtimes;
pub use hibernal_runtime::container::run_if_helper;
pub use hibernal_runtime::container::supervisor::supervise;
pub use hibernal_store::{Collected, Progress, Retention, SaveId};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::activity::{Awake, Cause};
pub use self::admission::{MAX_PAGE, WantedResources};
pub use self::build::{BASE_TEMPLATE, DOCKER_TEMPLATE, INTERPRETER_PORTS, is_built_in, is_interpreter_image};
pub use self::cluster::{Ask, Peering, Peers, after_hops, hops};
pub use self::create::{ENTRYPOINT, NewSandbox, Worker};
pub use self::data_directory::{ADMIN_KEY_FILE, move_catalog};
pub use self::egress::{
    Binding, BoundHeader, Credential, EgressChange, HeaderRules, Places, Substitution, Vault,
};
pub use self::error::{Error, ErrorKind, Result};
pub use self::handover::once_released;
pub use self::import::Placement;
pub use self::meters::{Costs, Grouping, Idler, SETUP_VARIABLE, Sample, Scope, Tab, UsageReport, UsageRow};
use self::model::{NodeId, Size};
pub use self::mounts::{HostFolders, NewMount, NewSource};
pub use self::requests::Keyed;
pub use self::rest::Parting;
pub use self::sandbox::*;
pub use self::settings::{ClusterSettings, Settings, StoreSettings, default_programs, parse_duration};
pub use self::store::{Damaged, Recover, Recovered, RecoveredSandbox, Standing, StoreStatus, Verified};
pub use self::teams::{
    Bulk, BulkAction, Caller, Lapse, NewKey, NewTeam, Right, SecretChange, Selection, TeamSettings, Usage,
    placeholder,
};
pub use self::volumes::{NewVolume, Volume};

const OUTAGE_RETRY: Duration = Duration::from_millis(500);
const MAX_SEARCH: usize = 256;

#[derive(Debug)]
pub struct Engine {
    settings: Settings,
    node: NodeId,
    started_at: Timestamp,
    host: admission::Host,
    keys: Arc<keys::Keys>,
    teams: Arc<teams::Teams>,
    authorities: Arc<egress::Authorities>,
    catalog: Arc<Catalog>,
    cluster: Option<cluster::Cluster>,
    pool: Arc<Pool>,
    runtimes: Runtimes,
    network: Network,
    buckets: hibernal_runtime::container::Buckets,
    bucket_links: buckets::Links,
    builds: build::Builds,
    failed_starts: warm::FailedStarts,
    registry: registry::Registry,
    spares: spares::Spares,
    schedule: schedule::Schedule,
    janitor: Arc<janitor::Janitor>,
    saver: store::Saver,
    telemetry: telemetry::Telemetry,
    operation_locks: locks::Locks<(model::SandboxId, String)>,
    edit_locks: locks::Locks<model::SandboxId>,
    /// Held while a volume is fetched or removed, and while a sandbox that mounts it is recorded.
    volume_locks: locks::Locks<model::VolumeId>,
    /// One for each key of the cache whose value is being made.
    cache_locks: locks::Locks<String>,
    volume_users: volumes::Users,
    /// For requests' keys, teams, their quotas, and work on the store as a whole.
    shared_locks: locks::SharedLocks,
    /// Held from checking the host's limit on running sandboxes until what was admitted counts. It is taken after the
    /// lock on a team's quota.
    placing: tokio::sync::Mutex<()>,
    reporting: tokio::sync::Mutex<()>,
    /// Subvolume ids that are marked disposable and not yet in use.
    reserved: tokio::sync::Mutex<Vec<model::SubvolumeId>>,
    hibernation: tokio::sync::OnceCell<std::result::Result<String, String>>,
    /// Held for reading from when a template is looked up until a record or a spare refers to it, and for as
    /// long as anything from the cache is used.
    template_use: tokio::sync::RwLock<()>,
    /// Work that a shutdown waits for.
    tasks: TaskTracker,
    stopping: CancellationToken,
    _lock: data_directory::Lock,
}

#[derive(Debug)]
pub struct Page<T> {
    pub items: Vec<T>,
    pub next: Option<Cursor>,
}

impl<T> Page<T> {
    /// `items` holds one more than `limit` if there is another page.
    fn of(mut items: Vec<T>, limit: u32, cursor: fn(&T) -> Cursor) -> Self {
        let more = items.len() > limit as usize;
        items.truncate(limit as usize);
        Self { next: items.last().filter(|_| more).map(cursor), items }
    }
}

#[derive(Debug)]
pub struct Status {
    /// The caller's. Only its sandboxes are counted.
    pub team: model::TeamId,
    pub node: NodeId,
    pub started_at: Timestamp,
    pub cpus: u32,
    pub memory: Size,
    pub pool: String,
    pub pool_size: Size,
    pub pool_free: Size,
    pub sandboxes: Vec<(String, i64)>,
    pub spares: usize,
    pub hibernation: Result<String>,
    pub store: Option<StoreStatus>,
    /// Those of a cluster, for its operator.
    pub nodes: Vec<model::Member>,
}

impl Engine {
    /// Finds a sandbox by id or name. It may be removed or purged.
    pub async fn sandbox(self: &Arc<Self>, caller: &Caller, reference: &str) -> Result<Sandbox> {
        let found = self.sandbox_on_any_node(caller, reference).await?;
        if found.record().node == self.node && !found.record().resumes {
            return Ok(found);
        }
        Box::pin(self.bring(found)).await?.opened_by(caller).ok_or_else(|| Error::no_sandbox(reference))
    }

    /// If another node has it, the handle only shows its record as it is now.
    pub async fn sandbox_on_any_node(self: &Arc<Self>, caller: &Caller, reference: &str) -> Result<Sandbox> {
        let id = match reference.parse() {
            Ok(id) => Some(id),
            Err(_) => self.catalog.sandbox_named(&caller.team, reference).await?,
        };
        let cell = match &id {
            Some(id) => self.registry.load(id, &self.catalog, &self.node).await?,
            None => None,
        };
        match cell.and_then(|cell| Sandbox::new(self, cell).opened_by(caller)) {
            Some(found) => Ok(found),
            None => self
                .saver
                .require_complete(format_args!("sandbox {reference:?}"))
                .and(Err(Error::no_sandbox(reference))),
        }
    }

    /// For requests that carry a sandbox's own token instead of a key, which the caller then has to check.
    pub async fn sandbox_of_any_team(self: &Arc<Self>, id: &str) -> Result<Sandbox> {
        Box::pin(self.bring(self.peek(&id.parse().map_err(|_| Error::no_sandbox(id))?).await?)).await
    }

    /// On any node.
    async fn peek(self: &Arc<Self>, id: &model::SandboxId) -> Result<Sandbox> {
        let cell = self.registry.load(id, &self.catalog, &self.node).await?;
        Ok(Sandbox::new(self, cell.ok_or_else(|| Error::no_sandbox(id))?))
    }

    /// One of this node's, for the server's own work.
    async fn load(self: &Arc<Self>, id: &model::SandboxId) -> Result<Sandbox> {
        let sandbox = self.peek(id).await?;
        sandbox.require_own().map(|()| sandbox)
    }

    async fn load_named(self: &Arc<Self>, id: &str) -> Result<Sandbox> {
        self.load(&id.parse().map_err(|_| Error::no_sandbox(id))?).await
    }

    pub async fn list(&self, caller: &Caller, filter: &Filter, limit: u32) -> Result<Page<model::Sandbox>> {
        admission::check_page(limit)?;
        admission::check_metadata(filter.metadata.iter().map(|(key, value)| (key, value)))?;
        admission::require(filter.search.as_ref().is_none_or(|text| text.len() <= MAX_SEARCH), || {
            format!("a search has at most {MAX_SEARCH} bytes")
        })?;
        let mut records = self.catalog.sandboxes(&caller.team, filter, limit + 1).await?;
        records.iter_mut().for_each(|record| caller.redact(record));
        Ok(Page::of(records, limit, Cursor::after))
    }

    /// How many of the caller's sandboxes are in each state.
    pub async fn count_by_state(&self, caller: &Caller) -> Result<Vec<(String, i64)>> {
        Ok(self.catalog.count_by_state(&caller.team).await?)
    }

    pub async fn status(self: &Arc<Self>, caller: &Caller) -> Result<Status> {
        let space = self.with_pool(Pool::space).await?;
        let (mut store, is_operator) = (self.store_status().await, caller.right() == Right::Operate);
        // Paths, addresses and failures are the operator's to know.
        for store in store.iter_mut().filter(|_| !is_operator) {
            store.url.clear();
            let cause = if let Standing::Unknown(cause) = &mut store.standing { cause } else { &mut None };
            store.failure.iter_mut().chain(cause).for_each(|text| *text = "the operator can see why".into());
        }
        Ok(Status {
            team: caller.team.clone(),
            node: self.node.clone(),
            started_at: self.started_at,
            cpus: self.host.cpus,
            memory: self.host.memory,
            pool: if is_operator { self.pool.description() } else { String::new() },
            pool_size: Size(space.total),
            pool_free: Size(space.free),
            sandboxes: self.count_by_state(caller).await?,
            spares: self.spares.count(),
            hibernation: self.hibernation().await,
            store,
            nodes: self.cluster.iter().filter(|_| is_operator).flat_map(cluster::Cluster::members).collect(),
        })
    }

    async fn with_pool<T: Send + 'static>(
        &self,
        action: impl FnOnce(&Pool) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let pool = self.pool.clone();
        Ok(tokio::task::spawn_blocking(move || action(&pool)).await.map_err(anyhow::Error::from)??)
    }

    /// For work that nobody would ask for again, and that only the catalog can make unavailable. `None` if the server
    /// stops first.
    async fn despite_outages<T, F>(&self, work: impl Fn() -> F) -> Option<Result<T>>
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            match work().await {
                Err(error) if error.kind == ErrorKind::Unavailable => {}
                result => return Some(result),
            }
            let back =
                async { tokio::join!(tokio::time::sleep(OUTAGE_RETRY), self.catalog.await_reachable()) };
            self.stopping.run_until_cancelled(back).await?;
        }
    }

    /// Runs `work` to its end even if the caller hangs up, the server is told to stop, or the catalog goes away half way.
    async fn finish<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        // Taken before the check, so that a shutdown cannot slip in between the two.
        let _guard = self.tasks.token();
        if self.stopping.is_cancelled() {
            return Err(Error::shutting_down());
        }
        self.tasks
            .spawn(hibernal_catalog::as_a_whole(after_hops(hops(), work)))
            .await
            .map_err(anyhow::Error::from)?
    }
}
