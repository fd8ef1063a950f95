//! From a disk, and perhaps a memory image, to a guest that answers.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use hibernal_disk::{BootRoom, Kind};
use hibernal_net::{Link, Rules};
use hibernal_protocol::{Hello, Request};
use hibernal_runtime::{Image, Instance, Layers, Limits, Mode, Wiring};

use crate::disk_image::quota;
use crate::guest::Guest;
use crate::model::{self, Isolation, Mount, Reason, Recovery, Resources, SandboxId, SubvolumeId, TeamId};
use crate::subvolumes::Scratch;
use crate::{Engine, Error, Result, crash};

const HELLO_TIMEOUT: Duration = Duration::from_secs(30);

/// What is fixed when a sandbox boots.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) template: SubvolumeId,
    pub(crate) mode: Mode,
    pub(crate) isolation: Isolation,
}

/// What is to be started.
#[derive(Debug, Clone)]
pub(crate) struct Plan {
    pub(crate) id: SandboxId,
    pub(crate) disk: SubvolumeId,
    pub(crate) shape: Shape,
    pub(crate) resources: Resources,
}

/// A memory image, which is an error where there should have been one, and the mounts that it may have had.
pub(crate) type Memory<'a> = (Result<Image>, &'a TeamId, &'a [Mount]);

#[derive(Debug)]
pub(crate) struct Booted {
    pub(crate) instance: Arc<dyn Instance>,
    pub(crate) link: Arc<Link>,
    pub(crate) guest: Guest,
    pub(crate) has_memory: bool,
}

/// A booted sandbox that has no record. Its disk is marked disposable until one claims it.
#[derive(Debug)]
pub(crate) struct Unclaimed {
    pub(crate) plan: Plan,
    pub(crate) booted: Booted,
    /// Set if it should have had processes, and was booted instead.
    pub(crate) loss: Option<Recovery>,
}

pub(crate) fn restore_failed(id: &SandboxId, error: Error) -> Recovery {
    tracing::warn!(sandbox = %id, "booting from the disk, since the memory cannot be restored: {error}");
    Recovery::now(Reason::RestoreFailed, Some(error.message))
}

impl Engine {
    pub(crate) fn plan(&self, record: &model::Sandbox) -> Plan {
        let shape =
            Shape { template: record.template, mode: self.mode(record.docker), isolation: record.isolation };
        Plan { id: record.id.clone(), disk: record.disk, shape, resources: record.resources }
    }

    pub(crate) fn limits(&self, resources: Resources) -> Limits {
        let Resources { cpus, memory, disk } = resources;
        Limits { cpus, memory_bytes: memory.0, pids: self.settings.pids, disk_bytes: disk.0 }
    }

    /// Gives what was started by `plan` another size.
    pub(crate) async fn apply(
        &self,
        instance: &dyn Instance,
        plan: &Plan,
        resources: Resources,
    ) -> Result<()> {
        instance.set_limits(self.limits(resources)).await?;
        let Plan { disk, shape, .. } = *plan;
        self.with_pool(move |pool| pool.set_quota(disk.0, quota(pool, disk, shape.isolation, resources)?))
            .await
    }

    /// Boots a fresh copy of the template, with no egress rules but the operator's.
    pub(crate) async fn prepare(self: &Arc<Self>, shape: Shape, resources: Resources) -> Result<Unclaimed> {
        self.require_isolation(shape.isolation).await?;
        let pristine = self.pristine_disk(shape.template, shape.isolation).await?;
        self.start_on(self.copy(pristine, Kind::Disk).await?, shape, Rules::default(), resources, None).await
    }

    pub(crate) async fn start_on(
        &self,
        disk: Scratch,
        shape: Shape,
        rules: Rules,
        resources: Resources,
        memory: Option<Memory<'_>>,
    ) -> Result<Unclaimed> {
        let plan = Plan { id: SandboxId::random(), disk: disk.id, shape, resources };
        let (booted, loss) = match memory {
            None => (self.boot(&plan, rules).await?, None),
            Some((image, team, mounts)) => {
                match async {
                    self.restore(&plan, rules.clone(), &image?, team, mounts, async { Ok(()) }).await
                }
                .await
                {
                    Ok(booted) => (booted, None),
                    Err(error) => (self.boot(&plan, rules).await?, Some(restore_failed(&plan.id, error))),
                }
            }
        };
        disk.keep();
        Ok(Unclaimed { plan, booted, loss })
    }

    pub(crate) async fn discard(&self, unclaimed: Unclaimed) {
        unclaimed.booted.guest.disconnect();
        match unclaimed.booted.instance.stop().await {
            Ok(()) => self.janitor.dispose(unclaimed.plan.disk),
            Err(error) => tracing::error!("cannot stop an unused sandbox: {error:#}"),
        }
    }

    async fn open_disk(&self, plan: &Plan) -> Result<(Layers, BootRoom)> {
        let Plan { disk, shape, resources, .. } = *plan;
        let room = self.with_pool(move |pool| pool.make_room_to_boot(disk.0, resources.disk.0)).await?;
        Ok((self.layers(disk, shape.template), room))
    }

    pub(crate) fn layers(&self, disk: SubvolumeId, template: SubvolumeId) -> Layers {
        let hibernal_disk::Layers { lower, upper, work } = self.pool.layers(disk.0, template.0);
        Layers { lower, upper, work }
    }

    async fn enforce_quota(&self, plan: &Plan, room: BootRoom) -> Result<()> {
        let Plan { disk, shape, resources, .. } = *plan;
        self.with_pool(move |pool| {
            drop(room);
            pool.set_quota(disk.0, quota(pool, disk, shape.isolation, resources)?)
        })
        .await
    }

    /// Sets the link, even if `meanwhile` fails.
    fn wiring<'a>(
        &'a self,
        plan: &'a Plan,
        rules: Rules,
        link: &'a OnceLock<Arc<Link>>,
        meanwhile: impl Future<Output = Result<()>> + Send + 'a,
    ) -> Wiring<'a> {
        Box::new(move |namespace| {
            Box::pin(async move {
                let attach = self.network.attach(plan.id.as_str(), namespace, plan.shape.isolation, rules);
                let (network, other) = tokio::join!(attach, meanwhile);
                network.map(|made| _ = link.set(made)).and(other.map_err(Into::into))
            })
        })
    }

    pub(crate) async fn boot(&self, plan: &Plan, rules: Rules) -> Result<Booted> {
        let (layers, room) = self.open_disk(plan).await?;
        let data = self.docker_data(plan).await?;
        let (link, runtime) = (OnceLock::new(), self.runtimes.of(plan.shape.isolation));
        let wiring = self.wiring(plan, rules, &link, async {
            crash::point("boot.launched");
            Ok(())
        });
        let instance = runtime
            .boot(plan.id.as_str(), layers, self.limits(plan.resources), plan.shape.mode, wiring)
            .await?;
        let greeted = async {
            let link = link.get().cloned().context("the sandbox has no network")?;
            let guest = greet(&*instance).await?;
            for mount in &data {
                instance.attach(mount).await.context("cannot mount Docker's data")?;
            }
            Ok((link, guest))
        };
        let ready = tokio::try_join!(self.enforce_quota(plan, room), greeted);
        crash::point("boot.ready");
        or_stop(ready.map(|((), ready)| ready), instance, false).await
    }

    /// No process runs before `meanwhile` has succeeded. An image that is to stay frozen first loses its operations.
    pub(crate) async fn restore(
        &self,
        plan: &Plan,
        rules: Rules,
        image: &Image,
        team: &TeamId,
        mounts: &[Mount],
        meanwhile: impl Future<Output = Result<()>> + Send,
    ) -> Result<Booted> {
        let mut sources = Vec::new();
        for mount in mounts {
            sources.push(self.open_mount(plan, team, mount).await?);
        }
        let (layers, room) = self.open_disk(plan).await?;
        let link = OnceLock::new();
        let wire = self.wiring(plan, rules, &link, meanwhile);
        let wiring: Wiring = Box::new(|namespace| {
            Box::pin(async {
                let wired = wire(namespace).await;
                crash::point("restore.wired");
                wired
            })
        });
        let instance = self
            .runtimes
            .of(plan.shape.isolation)
            .restore(plan.id.as_str(), layers, self.limits(plan.resources), image, &sources, wiring)
            .await?;
        crash::point("restore.done");
        let connect = async {
            let link = link.get().cloned().context("the restored sandbox has no network")?;
            let guest = Guest::connect(&*instance).await?;
            if image.frozen {
                guest.disown().await?;
                instance.thaw().await?;
            }
            Ok((link, guest))
        };
        let ready = tokio::try_join!(self.enforce_quota(plan, room), connect);
        or_stop(ready.map(|((), ready)| ready), instance, true).await
    }
}

async fn or_stop(
    ready: Result<(Arc<Link>, Guest)>,
    instance: Arc<dyn Instance>,
    has_memory: bool,
) -> Result<Booted> {
    match ready {
        Ok((link, guest)) => Ok(Booted { instance, link, guest, has_memory }),
        Err(error) => instance.stop().await.map_err(Into::into).and(Err(error)),
    }
}

async fn greet(instance: &dyn Instance) -> Result<Guest> {
    let guest = Guest::connect(instance).await?;
    let hello = tokio::time::timeout(HELLO_TIMEOUT, guest.call::<Hello>(&Request::Hello)).await;
    hello.ok().and_then(Result::ok).context("the sandbox's guest did not start")?;
    Ok(guest)
}
