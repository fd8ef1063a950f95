//! This node's own Lease. Its sandboxes run only while that was renewed a short while ago.
//!
//! ```text
//! a renewal is sent          the supervisor freezes every sandbox      others may seize the Lease
//! |--------------------------------------|--------------------------------------|
//! 0                              3/4 of its duration             its duration after they saw that renewal
//! ```

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hibernal_kubernetes::{Lease, Leases};
use hibernal_runtime::container::supervisor::{Supervisor, clock};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::ClusterSettings;
use crate::data_directory::DataDirectory;

/// A node that has stopped in good order has this many durations to come back with its disks.
const ABSENCE: u32 = 15;

#[derive(Debug)]
pub(super) struct Tenure {
    pub(super) leases: Leases,
    /// Between renewals.
    pub(super) period: Duration,
    runs_for: Duration,
    supervisor: Supervisor,
    /// Absent once the node has left.
    lease: tokio::sync::Mutex<Option<Lease>>,
    /// On the supervisor's clock.
    valid_until: Mutex<Duration>,
    lost: CancellationToken,
}

impl Tenure {
    pub(super) async fn acquire(
        settings: &ClusterSettings,
        directory: &DataDirectory,
        was_lost: bool,
    ) -> Result<Self> {
        let (duration, node) = (settings.lease, directory.node.as_str());
        let supervisor = Supervisor::attach(&directory.owner)?;
        let leases = Leases::open(&settings.name, duration / 4).await?;
        let found = leases.read(node).await?.unwrap_or(Lease::missing(node, duration));
        if was_lost || found.is_seized {
            tracing::warn!("the cluster had given this node up for lost, so what it was running ends");
            supervisor.kill_sandboxes()?;
        }
        let (runs_for, sent_at) = (duration * 3 / 4, clock());
        let lease = leases.write(&Lease { duration, is_seized: false, ..found }).await?;
        Ok(Self {
            leases,
            period: duration / 10,
            runs_for,
            supervisor,
            lease: Some(lease.context("another node has just seized it")?).into(),
            valid_until: (sent_at + runs_for).into(),
            lost: CancellationToken::new(),
        })
    }

    /// Lets the sandboxes run, and renews the Lease from here on.
    pub(super) fn keep(self) -> Result<Arc<Self>> {
        self.supervisor.vouch(*self.valid_until.lock())?;
        let tenure = Arc::new(self);
        tokio::spawn(tenure.clone().run());
        Ok(tenure)
    }

    async fn run(self: Arc<Self>) {
        let mut is_failing = false;
        while !self.lost.is_cancelled() {
            tokio::time::sleep(self.period).await;
            let renewed = self.renew().await;
            match (&renewed, is_failing) {
                (Err(error), false) => tracing::warn!("cannot renew this node's Lease: {error:#}"),
                (Ok(()), true) if !self.lost.is_cancelled() => {
                    tracing::info!("this node's Lease is renewed again")
                }
                _ => {}
            }
            is_failing = renewed.is_err();
        }
    }

    async fn renew(&self) -> Result<()> {
        let Some(lease) = &mut *self.lease.lock().await else { return Ok(()) };
        loop {
            let until = clock() + self.runs_for;
            if let Some(renewed) = self.leases.write(lease).await? {
                (*lease, *self.valid_until.lock()) = (renewed, until);
                return self.supervisor.vouch(until);
            }
            // It may be a renewal whose answer was lost.
            let Some(found) = self.leases.read(&lease.node).await?.filter(|found| !found.is_seized) else {
                self.lost.cancel();
                return Ok(());
            };
            lease.version = found.version;
        }
    }

    pub(super) fn time_left(&self) -> Duration {
        self.valid_until.lock().saturating_sub(clock())
    }

    pub(super) async fn lost(&self) {
        self.lost.cancelled().await;
    }

    /// No sandbox may have processes.
    pub(super) async fn leave(&self) -> Result<()> {
        let Some(lease) = self.lease.lock().await.take() else { return Ok(()) };
        self.leases.write(&Lease { duration: lease.duration * ABSENCE, ..lease }).await.map(drop)
    }
}
