//! Bringing a container back from its memory image, and finding out whether that works here.

use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio::task::spawn_blocking;

use super::cgroup::Cgroup;
use super::instance::Container;
use super::{Containers, helper};
use crate::{Image, Instance, Layers, Limits, Mode, Mount, Runtime, Wiring, no_network};

const PROBE: &str = "probe";

impl Containers {
    pub(super) async fn revive(
        &self,
        cgroup: &Cgroup,
        layers: Layers,
        limits: Limits,
        image: &Image,
        mounts: &[Mount],
        wiring: Wiring<'_>,
    ) -> Result<Arc<Container>> {
        let (fresh, unrun) = (cgroup.clone(), self.host.note_unrun(cgroup.name())?);
        spawn_blocking(move || fresh.create()).await?.context("cannot make the sandbox's cgroups")?;
        let run = self.criu.restore(layers, cgroup, image, mounts).await?;
        let restored = async {
            let pid = run.reach("setup-namespaces").await?.context("CRIU named no process")?;
            let container = Container::new(pid, cgroup.clone(), self.clone())?;
            // CRIU restores the mounts meanwhile. It needs the network only for the sockets that follow.
            run.proceed().await?;
            let network = async {
                let mut sysctls =
                    tokio::process::Command::from(helper::command(helper::SYSCTLS, &pid.as_raw_pid())?);
                helper::answer(sysctls.output().await?)?;
                wiring(container.init.network_namespace()?).await
            };
            tokio::try_join!(network, container.begin_limits(limits))?;
            // The last step at which CRIU still gives up if the server is gone.
            run.reach("post-restore").await?;
            container.end_limits(limits).await?;
            fs::remove_file(&unrun)?;
            run.proceed().await?;
            run.complete().await.map(|()| container)
        };
        let restored = restored.await;
        let container = run.finish(restored).await?;
        match image.frozen {
            true => container.settle_frozen().await?,
            false => container.settle_soon().await,
        }
        Ok(container)
    }

    /// CRIU's own check passes on versions that then fail on every container, so this does the real thing.
    pub(super) async fn probe(&self) -> Result<String> {
        let criu = &self.criu;
        let version = criu.version().await?;
        // It lasts until the machine reboots.
        let (proof, subject) =
            (criu.home().join("proof"), format!("{version} {}", self.host.guest.display()));
        if fs::read_to_string(&proof).is_ok_and(|proven| proven == subject) {
            return Ok(version);
        }
        let (scratch, layers) = self.host.empty_root()?;
        let image = Image { directory: scratch.path().join("image"), frozen: false };
        fs::create_dir(&image.directory)?;
        let limits = Limits { cpus: 1, memory_bytes: 64 << 20, pids: 16, disk_bytes: 0 };
        let round_trip = async {
            let first = self.boot(PROBE, layers.clone(), limits, Mode::Plain, no_network()).await?;
            let dumped = async { first.freeze().await.and(first.dump(&image.directory, &[]).await) }.await;
            first.stop().await.and(dumped)?;
            let cgroup = Cgroup::new(&self.host.hierarchies, PROBE);
            let second = self.revive(&cgroup, layers, limits, &image, &[], no_network()).await;
            let second = self.host.or_clean_up(second, cgroup).await?;
            let answers = second.hang_up().await.is_ok();
            second.stop().await?;
            ensure!(answers, "the restored guest does not answer");
            Ok(())
        };
        round_trip.await.with_context(|| format!("{version} does not work on this kernel"))?;
        fs::write(proof, subject)?;
        Ok(version)
    }
}
