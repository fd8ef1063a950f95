//! Starting the engine on whatever an earlier server left, and stopping it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use hibernal_catalog::{Among, Catalog, Change};
use hibernal_disk::{Pool, PoolConfig};
use hibernal_net::Network;
use hibernal_runtime::Runtimes;
use jiff::Timestamp;
use rustix::process::{Resource, Rlimit};

use crate::admission::Host;
use crate::build::Builds;
use crate::cluster::Cluster;
use crate::data_directory::DataDirectory;
use crate::keys::Keys;
use crate::locks::SharedLocks;
use crate::model::{self, Reason, Size, StateKind};
use crate::store::Saver;
use crate::{
    Engine, Parting, Sandbox, Settings, WantedResources, activity, buckets, doctor, egress, hibernator,
    janitor, meters, rest, schedule, spares, teams,
};

const UNLOGGED_DENIALS: usize = 1024;

impl Engine {
    /// It blocks at times, which does no harm while nothing is being served.
    pub async fn open(mut settings: Settings) -> Result<Arc<Self>> {
        settings.check_cluster()?;
        require_fit_machine()?;
        raise_open_file_limit()?;
        let directory = DataDirectory::open(&settings.data_directory).with_context(|| {
            format!("cannot use the data directory {}", settings.data_directory.display())
        })?;
        settings.data_directory = directory.path.clone();
        let database =
            settings.catalog.clone().map(|it| if settings.cluster.is_some() { it.shared() } else { it });
        let catalog = Arc::new(Catalog::open(&directory.path, &directory.node, database.as_ref()).await?);
        let (keys, admin_key) = Keys::open(&mut settings, catalog.teams_since(0).await?.is_empty())?;
        let cluster = match settings.cluster.clone() {
            Some(it) => Some(
                Cluster::join(it, &directory, &catalog, &keys).await.context("cannot join the cluster")?,
            ),
            None => None,
        };
        let shared_locks =
            SharedLocks::new(cluster.as_ref().map(|_| (catalog.clone(), directory.node.clone())));
        let teams = teams::open(&catalog, &shared_locks, &admin_key).await?;
        let saver = Saver::open(&settings.store, &directory.node, &catalog, &keys.for_store()).await?;
        if let Some(cluster) = &cluster {
            saver.store()?.write_as(cluster.life());
        }
        let pool_config = PoolConfig {
            device: settings.pool_device.clone(),
            max_bytes: settings.pool_max.map(|size| size.0),
            host_reserve: settings.host_reserve.0,
        };
        let pool = Arc::new(Pool::open(&directory.path, &pool_config)?);
        let runtimes = Runtimes::open(
            &directory.owner,
            &directory.path.join("guests"),
            &directory.path.join("run"),
            &settings.programs,
        )?;
        let (to_log, denials) = tokio::sync::mpsc::channel(UNLOGGED_DENIALS);
        let network =
            Network::open(&directory.owner, &directory.path.join("run"), settings.egress.clone(), to_log)
                .await?;
        let system = rustix::system::sysinfo();
        let engine = Arc::new(Self {
            host: Host {
                cpus: runtimes.cpu_count(),
                memory: Size(system.totalram * u64::from(system.mem_unit)),
            },
            buckets: runtimes.buckets(&settings.rclone),
            builds: Builds::new(runtimes.cpu_count()),
            settings,
            node: directory.node,
            started_at: Timestamp::now(),
            keys: keys.into(),
            teams: teams.into(),
            authorities: Default::default(),
            bucket_links: Default::default(),
            failed_starts: Default::default(),
            shared_locks,
            volume_users: Default::default(),
            cluster,
            placing: Default::default(),
            reporting: Default::default(),
            catalog,
            pool,
            runtimes,
            network,
            registry: Default::default(),
            spares: Default::default(),
            schedule: Default::default(),
            janitor: Default::default(),
            saver,
            telemetry: Default::default(),
            operation_locks: Default::default(),
            edit_locks: Default::default(),
            volume_locks: Default::default(),
            cache_locks: Default::default(),
            reserved: Default::default(),
            hibernation: Default::default(),
            template_use: Default::default(),
            tasks: Default::default(),
            stopping: Default::default(),
            _lock: directory.lock,
        });
        engine.reconcile().await.context("cannot take over the sandboxes")?;
        if let Err(error) = engine.check_defaults().await {
            engine.shutdown(Parting::LeaveRunning).await?;
            bail!("the default size of a sandbox is unfit: {error}");
        }
        engine.start_saving().await;
        engine.start_cluster();
        if engine.cluster.is_none() {
            engine.tasks.spawn(rest::wake_those_that_ran(engine.clone()));
        }
        engine.tasks.spawn(schedule::run(engine.clone()));
        engine.tasks.spawn(janitor::run(engine.clone()));
        engine.tasks.spawn(buckets::run(engine.clone()));
        engine.tasks.spawn(hibernator::run(engine.clone()));
        engine.tasks.spawn(activity::run(engine.clone()));
        engine.tasks.spawn(meters::run(engine.clone()));
        engine.tasks.spawn(spares::run(engine.clone()));
        engine.tasks.spawn(egress::run(engine.clone(), denials));
        Ok(engine)
    }

    async fn check_defaults(&self) -> crate::Result<()> {
        let defaults = self.default_resources();
        let wanted = WantedResources { cpus: Some(defaults.cpus), memory: Some(defaults.memory), disk: None };
        self.grant(wanted, defaults).await.map(drop)
    }

    /// Makes the kernel agree with the catalog, and the catalog with what the kernel has lost.
    async fn reconcile(self: &Arc<Self>) -> Result<()> {
        let boot_id = tokio::fs::read_to_string("/proc/sys/kernel/random/boot_id").await?.trim().to_owned();
        let rebooted = self.catalog.boot_id(&self.node).await?.as_ref() != Some(&boot_id);
        let loss = if rebooted { Reason::HostRebooted } else { Reason::GuestDied };

        let mut instances: HashMap<_, _> = self.runtimes.adopt().await?.into_iter().collect();
        let mut adoptions = tokio::task::JoinSet::new();
        let mut records = self.catalog.sandboxes_in(&self.node, StateKind::Running).await?;
        records.extend(self.catalog.sandboxes_in(&self.node, StateKind::Frozen).await?);
        // The other instances may include one whose restore ended after the server did.
        let known: HashSet<_> = records.iter().map(|record| record.id.to_string()).collect();
        for id in instances.keys().filter(|name| !known.contains(*name)).filter_map(|name| name.parse().ok())
        {
            let is_waking = |record: &model::Sandbox| {
                record.node == self.node && record.memory.as_ref().is_some_and(|image| image.opened)
            };
            records.extend(self.catalog.sandbox(&id).await?.filter(is_waking));
        }
        for record in records {
            let instance = instances.remove(record.id.as_str());
            let sandbox = Sandbox::new(self, self.registry.insert(Arc::new(record)));
            adoptions.spawn(async move {
                // One sandbox's trouble must not keep the server from all the others.
                if let Err(error) = sandbox.adopt(instance, loss).await {
                    tracing::error!(sandbox = %sandbox.id(), "cannot adopt the sandbox: {error}");
                }
            });
        }
        adoptions.join_all().await;
        self.adopt_buckets().await?;
        // What is left are spares, and sandboxes that were being started, stopped or removed.
        futures_util::future::try_join_all(instances.values().map(|instance| instance.stop())).await?;
        for name in self.runtimes.unrun() {
            if let Ok(sandbox) = self.load_named(&name).await {
                sandbox.turn().await.close_image().await?;
            }
        }
        for id in self.catalog.orphans(&self.node).await? {
            self.dismiss_worker(&id).await?;
        }
        // Some of those may hold work that was never saved, until the notes about them are read.
        match self.read_notes().await {
            Ok(()) => {
                // Those in reserve are among them, and must not be handed out once they are to be deleted.
                let mut reserved = self.reserved.lock().await;
                reserved.clear();
                self.catalog
                    .disposable_subvolumes(&self.node)
                    .await?
                    .into_iter()
                    .for_each(|id| self.janitor.dispose(id));
            }
            Err(error) => {
                tracing::error!("cannot keep this node's unsaved work, so nothing is deleted: {error}")
            }
        }
        Ok(self.catalog.commit(vec![Change::NodeBooted { node: self.node.clone(), boot_id }]).await?)
    }

    /// Finishes the work in hand. If no sandbox is left with processes, it also gives back
    /// everything that the server holds in the kernel. After an error the process has to exit at once, as if killed,
    /// since work that is dropped would clean up after a commit that may have happened.
    pub async fn shutdown(self: &Arc<Self>, parting: Parting) -> Result<()> {
        tokio::select! {
            ended = self.wind_down(parting) => ended,
            away = self.catalog.await_outage() => Err(away.into()),
        }
    }

    async fn wind_down(self: &Arc<Self>, parting: Parting) -> Result<()> {
        // Again, for what was being made or woken during the first.
        self.drain().await;
        if parting == Parting::Hibernate {
            self.rest().await;
        }
        self.settle_meters(Among::All).await?;
        self.drain_saves().await;
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.discard_spares(|_| true).await;
        self.reserved.lock().await.drain(..).for_each(|id| self.janitor.dispose(id));
        self.delete_disposed().await?;
        self.catalog.flush().await?;
        if !self.wind_down_buckets().await? && self.registry.cells().iter().all(|cell| cell.live().is_none())
        {
            self.depart().await?;
            self.runtimes.release().await?;
            self.network.release().await?;
            self.with_pool(Pool::release).await?;
        }
        Ok(())
    }
}

fn require_fit_machine() -> Result<()> {
    let problems = doctor::checks().into_iter().filter_map(|check| Some((check.name, check.result.err()?)));
    let problems: String = problems.map(|(name, problem)| format!("\n  {name}: {problem}")).collect();
    if !problems.is_empty() {
        bail!("this machine cannot run sandboxes yet:{problems}");
    }
    Ok(())
}

/// Each sandbox and each connection takes descriptors. Sandboxes inherit the limit too.
fn raise_open_file_limit() -> Result<()> {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let current = maximum.map(|maximum| maximum.min(1 << 20));
    Ok(rustix::process::setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}
