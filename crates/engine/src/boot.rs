//! From a disk to a guest that answers.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hibernal_catalog::Change;
use hibernal_protocol::{Hello, Request};
use hibernal_runtime::{Instance, Layers, Limits};

use crate::guest::Guest;
use crate::model::{Resources, SandboxId, SubvolumeId};
use crate::{Engine, Result, crash};

const HELLO_TIMEOUT: Duration = Duration::from_secs(30);

/// What is fixed when a sandbox boots.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) template: SubvolumeId,
    pub(crate) outbound: bool,
}

#[derive(Debug)]
pub(crate) struct Booted {
    pub(crate) instance: Arc<dyn Instance>,
    pub(crate) guest: Guest,
}

/// A booted sandbox that has no record. Its disk is marked disposable until one claims it.
#[derive(Debug)]
pub(crate) struct Unclaimed {
    pub(crate) id: SandboxId,
    pub(crate) disk: SubvolumeId,
    pub(crate) resources: Resources,
    pub(crate) booted: Booted,
}

impl Engine {
    pub(crate) fn limits(&self, resources: Resources) -> Limits {
        Limits { cpus: resources.cpus, memory_bytes: resources.memory.0, pids: self.settings.pids }
    }

    pub(crate) async fn apply(
        &self,
        instance: &dyn Instance,
        disk: SubvolumeId,
        resources: Resources,
    ) -> Result<()> {
        instance.set_limits(self.limits(resources)).await?;
        self.with_pool(move |pool| pool.set_quota(disk.0, resources.disk.0)).await
    }

    /// Returns an unused id, already recorded as disposable so that a crash cannot leak its subvolume.
    pub(crate) async fn reserve_subvolume(&self) -> Result<SubvolumeId> {
        let id = SubvolumeId(rand::random_range(1..hibernal_disk::ID_LIMIT));
        self.catalog.commit(vec![Change::MarkDisposable(self.node.clone(), id)]).await?;
        Ok(id)
    }

    pub(crate) async fn prepare(&self, shape: Shape, resources: Resources) -> Result<Unclaimed> {
        let (id, disk) = (SandboxId::random(), self.reserve_subvolume().await?);
        crash::point("create.reserved");
        let booted = async {
            self.with_pool(move |pool| pool.create_disk(disk.0, shape.template.0)).await?;
            crash::point("create.disk_made");
            self.boot(&id, disk, shape, resources).await
        };
        let booted = booted.await.inspect_err(|_| self.janitor.dispose(disk))?;
        Ok(Unclaimed { id, disk, resources, booted })
    }

    pub(crate) async fn discard(&self, unclaimed: Unclaimed) {
        unclaimed.booted.guest.disconnect();
        match unclaimed.booted.instance.stop().await {
            Ok(()) => self.janitor.dispose(unclaimed.disk),
            Err(error) => tracing::error!("cannot stop an unused sandbox: {error:#}"),
        }
    }

    pub(crate) async fn boot(
        &self,
        id: &SandboxId,
        disk: SubvolumeId,
        shape: Shape,
        resources: Resources,
    ) -> Result<Booted> {
        let room = self.with_pool(move |pool| pool.make_room_to_boot(disk.0, resources.disk.0)).await?;
        let hibernal_disk::Layers { lower, upper, work } = self.pool.layers(disk.0, shape.template.0);
        let instance =
            self.runtime.boot(id.as_str(), Layers { lower, upper, work }, self.limits(resources)).await?;
        crash::point("boot.launched");
        let quota = self.with_pool(move |pool| {
            drop(room);
            pool.set_quota(disk.0, resources.disk.0)
        });
        let network = async { Ok(self.network.attach(instance.network_namespace()?, shape.outbound).await?) };
        match tokio::try_join!(quota, network, greet(&*instance)) {
            Ok(((), (), guest)) => {
                crash::point("boot.ready");
                Ok(Booted { instance, guest })
            }
            Err(error) => instance.stop().await.map_err(Into::into).and(Err(error)),
        }
    }
}

async fn greet(instance: &dyn Instance) -> Result<Guest> {
    let guest = Guest::connect(instance).await?;
    let hello = tokio::time::timeout(HELLO_TIMEOUT, guest.call::<Hello>(&Request::Hello)).await;
    hello.ok().and_then(Result::ok).context("the sandbox's guest did not start")?;
    Ok(guest)
}
