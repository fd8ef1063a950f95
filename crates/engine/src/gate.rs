//! The reasons for which a workload is frozen. It runs only when there is none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use hibernal_runtime::Instance;
use tokio::sync::{Mutex, MutexGuard};

#[derive(Debug)]
pub(crate) struct Gate {
    instance: Arc<dyn Instance>,
    /// By whoever has the sandbox's turn.
    shut: Mutex<bool>,
    /// For its lag, which cannot wait for a turn. It changes only under the other's lock.
    held: AtomicBool,
}

impl Gate {
    pub(crate) fn new(instance: Arc<dyn Instance>) -> Self {
        Self { instance, shut: Mutex::default(), held: AtomicBool::default() }
    }

    pub(crate) async fn freeze(&self) -> Result<()> {
        let mut shut = self.shut.lock().await;
        self.instance.freeze().await.map(|()| *shut = true)
    }

    pub(crate) async fn pause(&self) -> Result<()> {
        let mut shut = self.shut.lock().await;
        self.instance.pause().await.map(|()| *shut = true)
    }

    pub(crate) async fn thaw(&self) -> Result<()> {
        let mut shut = self.shut.lock().await;
        *shut = false;
        if self.is_held() { Ok(()) } else { self.instance.thaw().await }
    }

    /// A process that is frozen cannot end, so nothing may freeze one from here on.
    pub(crate) async fn stop(&self) -> Result<()> {
        *self.shut.lock().await = true;
        self.instance.stop().await
    }

    /// Freezes the workload for the sake of a volume, and keeps everyone else from thawing it meanwhile.
    pub(crate) async fn still(&self) -> Still<'_> {
        let shut = self.shut.lock().await;
        // One that cannot be frozen must not keep the volume from being saved.
        let has_frozen = !*shut && !self.is_held() && self.instance.freeze().await.is_ok();
        Still { frozen: has_frozen.then_some(&*self.instance), _shut: shut }
    }

    pub(crate) fn is_held(&self) -> bool {
        self.held.load(Ordering::Acquire)
    }

    /// Holds or releases the workload, as `wanted` says at the moment that this takes effect.
    pub(crate) async fn hold(&self, wanted: impl FnOnce() -> bool) -> Result<()> {
        let (shut, held) = (self.shut.lock().await, wanted());
        match held {
            _ if *shut || held == self.is_held() => {}
            true => self.instance.pause().await?,
            false => {
                // A guest that does not answer must not be asked again in every round.
                self.held.store(false, Ordering::Release);
                self.instance.thaw().await?;
            }
        }
        self.held.store(held, Ordering::Release);
        Ok(())
    }
}

#[must_use]
pub(crate) struct Still<'a> {
    frozen: Option<&'a dyn Instance>,
    _shut: MutexGuard<'a, bool>,
}

impl Still<'_> {
    pub(crate) async fn release(self) -> Result<()> {
        match self.frozen {
            Some(instance) => instance.thaw().await,
            None => Ok(()),
        }
    }
}
