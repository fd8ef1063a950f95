//! One sandbox with a kernel of its own.
//!
//! Two things keep its workload from running. The host freezes the whole jail, which no guest can prevent. And the guest
//! *holds* the workload, so that the jail can be thawed for a moment, to be flushed, asked or dumped.

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_trait::async_trait;
use hibernal_protocol::line::Order;
use rustix::process::Pid;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::line::Line;
use super::{Facts, Kernel};
use crate::container::cgroup::{Cgroup, Probe};
use crate::container::init::Init;
use crate::host::Host;
use crate::manifest::Manifest;
use crate::{Instance, Limits, Mount, Usage};

/// After this a pause goes ahead without the guest.
const HOLD_PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(30);
/// A guest that has failed to flush is not asked again so soon, or it could run on while it is paused.
const FLUSH_RETRY: Duration = Duration::from_mins(5);
/// The guest's filesystem commits its journal once a second, and its other writes go sooner.
const WRITE_DELAY: Duration = Duration::from_millis(1250);
/// In bytes a second.
const SLOWEST_DUMP: u64 = 8 << 20;
const CRASH_SIGNS: [&str; 4] = ["hibernal: ", "Kernel panic", "panic: ", "fatal error: "];

#[derive(Debug)]
pub(super) struct Walled {
    pub(super) init: Init,
    host: Arc<Host>,
    kernel: Arc<dyn Kernel>,
    cgroup: Cgroup,
    probe: Probe,
    facts: Facts,
    line: Line,
    state: Mutex<State>,
    /// Set while nothing can have been written since the last flush. It changes only under the other's lock.
    is_flushed: AtomicBool,
}

#[derive(Debug)]
struct State {
    is_frozen: bool,
    /// `None` where that is not known.
    is_held: Option<bool>,
    may_be_dumped: bool,
    /// When the guest last failed to flush.
    failed_at: Option<Instant>,
    /// Limits that wait for a thaw.
    unfitted: Option<Limits>,
}

impl Walled {
    /// Blocks.
    pub(super) fn new(
        host: Arc<Host>,
        kernel: Arc<dyn Kernel>,
        cgroup: Cgroup,
        facts: Facts,
        line: Line,
        is_adopted: bool,
    ) -> Result<Arc<Self>> {
        let init = Init::new(Pid::from_raw(facts.pid).context("no process")?)?;
        let state = State {
            is_frozen: cgroup.is_frozen()?,
            is_held: None,
            may_be_dumped: is_adopted,
            failed_at: None,
            unfitted: None,
        };
        Ok(Arc::new(Self {
            init,
            host,
            kernel,
            cgroup,
            probe: Probe::default(),
            facts,
            line,
            state: state.into(),
            is_flushed: false.into(),
        }))
    }

    fn directory(&self) -> PathBuf {
        self.host.home.join(self.cgroup.name())
    }

    fn may_have_cached(&self) -> bool {
        self.kernel.isolation().has_disk_image() && !self.is_flushed.load(Ordering::Acquire)
    }

    async fn with_cgroup(&self, action: impl FnOnce(Cgroup) -> Result<()> + Send + 'static) -> Result<()> {
        let cgroup = self.cgroup.clone();
        spawn_blocking(|| action(cgroup)).await?
    }

    /// Nothing can be asked of such a sandbox any more.
    fn end_if_broken(&self) {
        if self.line.is_broken() {
            self.init.kill();
        }
    }

    async fn within(&self, patience: Duration, work: impl Future<Output = Result<()>>) -> Result<()> {
        self.end_if_broken();
        tokio::select! {
            done = work => done,
            () = self.init.ended() => Err(anyhow!("{}", self.cause_of_death().unwrap_or("its kernel has ended".into()))),
            () = tokio::time::sleep(patience) => bail!("its guest has not answered within {} s", patience.as_secs()),
        }
    }

    pub(super) async fn await_guest(&self, patience: Duration) -> Result<()> {
        let greeted = async {
            self.line.greeted().await;
            Ok(())
        };
        self.within(patience, greeted).await
    }

    async fn order(&self, order: Order) -> Result<()> {
        self.within(PATIENCE, self.line.order(order)).await
    }

    /// Lets the guest run.
    async fn lift(&self, state: &mut State) -> Result<()> {
        if state.is_frozen {
            self.with_cgroup(|cgroup| cgroup.thaw()).await?;
            state.is_frozen = false;
        }
        if state.may_be_dumped {
            self.within(PATIENCE, self.kernel.proceed(&self.directory())).await?;
            state.may_be_dumped = false;
        }
        Ok(())
    }

    async fn seal(&self, state: &mut State) -> Result<()> {
        self.with_cgroup(|cgroup| cgroup.freeze()).await.map(|()| state.is_frozen = true)
    }

    /// Leaves the guest running.
    async fn hold(&self, state: &mut State, patience: Duration) -> Result<()> {
        self.lift(state).await?;
        if state.is_held != Some(true) {
            state.is_held = None;
            self.within(patience, self.line.order(Order::Hold)).await?;
            state.is_held = Some(true);
        }
        Ok(())
    }

    /// Leaves the guest running, unless there was nothing to do.
    async fn write_out(&self, state: &mut State, holds: bool) -> Result<()> {
        if !self.may_have_cached() {
            return Ok(());
        }
        let flush = async {
            ensure!(
                !state.is_frozen || state.failed_at.is_none_or(|at| at.elapsed() > FLUSH_RETRY),
                "its guest does not obey"
            );
            state.failed_at = Some(Instant::now());
            if holds {
                self.hold(state, PATIENCE).await?;
            }
            self.order(Order::Flush).await.map(|()| state.failed_at = None)
        };
        flush.await.context("cannot flush the VM's cache")?;
        self.is_flushed.store(holds, Ordering::Release);
        Ok(())
    }

    /// Tells the guest of new limits, if there are any.
    async fn fit(&self, state: &mut State) -> Result<()> {
        let Some(limits) = state.unfitted.take() else { return Ok(()) };
        let device_bytes = self.kernel.fit_disk(&self.directory(), &self.facts.upper, limits).await?;
        self.order(Order::Fit { pids: limits.pids, device_bytes }).await
    }

    async fn release(&self, state: &mut State) -> Result<()> {
        self.is_flushed.store(false, Ordering::Release);
        self.lift(state).await?;
        if state.is_held.take() != Some(false) {
            let now_us = SystemTime::UNIX_EPOCH.elapsed()?.as_micros() as u64;
            self.order(Order::Release { now_us, seed: rand::random() }).await?;
        }
        state.is_held = Some(false);
        self.fit(state).await
    }
}

#[async_trait]
impl Instance for Walled {
    async fn attach(&self, mount: &Mount) -> Result<()> {
        bail!("nothing can be mounted at {:?} with the isolation {}", mount.target, self.kernel.isolation())
    }

    async fn replace(&self, mount: &Mount) -> Result<()> {
        self.attach(mount).await
    }

    fn open_files(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    async fn connect(&self) -> Result<UnixStream> {
        self.end_if_broken();
        self.init.network_namespace().context("cannot reach the guest")?;
        self.line.connect().await
    }

    async fn freeze(&self) -> Result<()> {
        let state = &mut *self.state.lock().await;
        let was_frozen = state.is_frozen;
        match self.write_out(state, true).await {
            Err(error) if !was_frozen => self.release(state).await.and(Err(error)),
            flushed => self.seal(state).await.and(flushed),
        }
    }

    async fn pause(&self) -> Result<()> {
        let state = &mut *self.state.lock().await;
        if !state.is_frozen || state.is_held != Some(true) {
            // It obeys as soon as it next runs, if ever.
            drop(self.hold(state, HOLD_PATIENCE).await);
        }
        self.seal(state).await
    }

    async fn flush(&self) -> Result<()> {
        if !self.may_have_cached() {
            return Ok(());
        }
        let state = &mut *self.state.lock().await;
        match state.is_frozen {
            true => self.write_out(state, true).await.and(self.seal(state).await),
            false => self.write_out(state, false).await,
        }
    }

    fn write_delay(&self) -> Duration {
        if self.may_have_cached() { WRITE_DELAY } else { Duration::ZERO }
    }

    async fn visit<'a>(&'a self, talk: Pin<Box<dyn Future<Output = ()> + Send + 'a>>) {
        let state = &mut *self.state.lock().await;
        let was_frozen = state.is_frozen;
        if !was_frozen || self.hold(state, HOLD_PATIENCE).await.is_ok() {
            talk.await;
        }
        if was_frozen && let Err(error) = self.seal(state).await {
            tracing::warn!("cannot freeze a sandbox again: {error:#}");
        }
    }

    async fn thaw(&self) -> Result<()> {
        self.release(&mut *self.state.lock().await).await
    }

    async fn dump(&self, image: &Path, _attached: &[PathBuf]) -> Result<()> {
        let state = &mut *self.state.lock().await;
        let dumped = async {
            self.write_out(state, true).await?;
            self.lift(state).await?;
            self.within(PATIENCE, self.line.hang_up()).await?;
            // The answer to this is the last thing on the line, so no part of a frame is in the image.
            state.is_held = None;
            self.hold(state, PATIENCE).await?;
            state.may_be_dumped = true;
            let patience = PATIENCE + Duration::from_secs(self.facts.limits.memory_bytes / SLOWEST_DUMP);
            let dumped =
                timeout(patience, self.kernel.dump(&self.init, &self.cgroup, &self.directory(), image)).await;
            dumped.inspect_err(|_| self.cgroup.kill_visitors()).context("it takes too long")??;
            let Facts { machine, guest, .. } = &self.facts;
            Manifest::new(self.kernel.isolation(), machine.clone(), guest.clone()).write(image)
        };
        let dumped = dumped.await;
        self.seal(state).await.and(dumped)
    }

    async fn set_limits(&self, limits: Limits) -> Result<()> {
        let (now, wanted) = (self.kernel.machine(self.facts.limits), self.kernel.machine(limits));
        ensure!(now == wanted, "it runs on {now}, which cannot become {wanted}");
        let (cpus, allowance) =
            (self.host.cpus.assign(self.cgroup.name(), limits.cpus), self.kernel.allowance(limits));
        self.with_cgroup(move |cgroup| cgroup.set_limits(allowance, &cpus)).await?;
        let state = &mut *self.state.lock().await;
        state.unfitted = Some(limits);
        if state.is_frozen { Ok(()) } else { self.fit(state).await }
    }

    fn usage(&self) -> Result<Usage> {
        self.probe.usage(&self.cgroup, &self.init)
    }

    fn cpu_time(&self) -> Result<Duration> {
        self.probe.cpu_time(&self.cgroup)
    }

    fn oom_kills(&self) -> Result<u64> {
        self.cgroup.oom_kills()
    }

    fn is_alive(&self) -> bool {
        self.init.is_alive()
    }

    async fn ended(&self) {
        self.init.ended().await;
    }

    fn cause_of_death(&self) -> Option<String> {
        if self.oom_kills().is_ok_and(|count| count > 0) {
            return Some("it has run out of memory".into());
        }
        if self.line.is_broken() {
            return Some("its guest has broken its line".into());
        }
        let log = self.line.log();
        let mut lines = log.lines().map(str::trim).filter(|line| !line.is_empty());
        let telling = lines.clone().find(|line| CRASH_SIGNS.iter().any(|sign| line.contains(sign)));
        let Some(line) = telling.or(lines.next_back()) else {
            return Some("its kernel has ended, or was killed".into());
        };
        Some(line.chars().filter(|character| !character.is_control()).take(400).collect())
    }

    async fn stop(&self) -> Result<()> {
        self.init.kill();
        self.with_cgroup(|cgroup| cgroup.kill()).await?;
        self.ended().await;
        self.host.cpus.release(self.cgroup.name());
        let directory = self.directory();
        self.with_cgroup(move |cgroup| cgroup.destroy().map(|()| drop(std::fs::remove_dir_all(directory))))
            .await
    }
}
