//! Bringing a container back from its memory image, and finding out whether that works here.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio::task::spawn_blocking;

use super::cgroup::Cgroup;
use super::instance::Container;
use super::user_namespace::ROOT_ID;
use super::{Containers, helper};
use crate::{Instance, Layers, Limits, Runtime, Wiring};

const PROBE: &str = "probe";

impl Containers {
    pub(super) async fn revive(
        &self,
        cgroup: &Cgroup,
        layers: Layers,
        limits: Limits,
        image: &Path,
        wiring: Wiring<'_>,
    ) -> Result<Arc<Container>> {
        let fresh = cgroup.clone();
        spawn_blocking(move || fresh.create()).await?.context("cannot make the sandbox's cgroups")?;
        let run = self.shared.criu.restore(layers, cgroup, image).await?;
        let restored = async {
            let pid = run.reach("setup-namespaces").await?.context("CRIU named no process")?;
            let container = Container::new(pid, cgroup.clone(), self.shared.clone())?;
            // CRIU restores the mounts meanwhile. It needs the network only for the sockets that follow.
            run.proceed().await?;
            let sysctls = async {
                let mut command =
                    tokio::process::Command::from(helper::command(helper::SYSCTLS, &pid.as_raw_pid())?);
                helper::answer(command.output().await?)
            };
            let limits = container.begin_limits(limits);
            tokio::try_join!(wiring(container.network_namespace()?), sysctls, limits)?;
            run.complete().await?;
            Ok(container)
        };
        let restored = restored.await;
        let container = run.finish(restored).await?;
        container.settle_soon(limits);
        Ok(container)
    }

    /// CRIU's own check passes on versions that then fail on every container, so this does the real thing.
    pub(super) async fn probe(&self) -> Result<String> {
        let criu = &self.shared.criu;
        let version = criu.version().await?;
        // It lasts until the machine reboots.
        let (proof, subject) = (criu.home().join("proof"), format!("{version} {}", self.guest.display()));
        if fs::read_to_string(&proof).is_ok_and(|proven| proven == subject) {
            return Ok(version);
        }
        let scratch = tempfile::tempdir_in(criu.home())?;
        let path = |name: &str| scratch.path().join(name);
        for name in ["lower/dev", "lower/proc", "lower/sys", "upper", "work", "image"] {
            fs::create_dir_all(path(name))?;
        }
        std::os::unix::fs::chown(path("upper"), Some(ROOT_ID), Some(ROOT_ID))?;
        let layers = || Layers { lower: path("lower"), upper: path("upper"), work: path("work") };
        let limits = Limits { cpus: 1, memory_bytes: 64 << 20, pids: 16 };
        let round_trip = async {
            let first = self.boot(PROBE, layers(), limits).await?;
            let dumped = async { first.freeze().await.and(first.dump(&path("image")).await) }.await;
            first.stop().await.and(dumped)?;
            let no_network = Box::new(|_| Box::pin(async { Ok(()) }) as _);
            let second = self.restore(PROBE, layers(), limits, &path("image"), no_network).await?;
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
