//! Tasks that run ahead of the blocking code which takes their results in order.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::{Error, Result};

/// Blocks until `work` is done or given up.
pub(crate) fn wait<T>(cancelled: &CancellationToken, work: impl Future<Output = Result<T>>) -> Result<T> {
    Handle::current().block_on(unless(cancelled, work))
}

/// Gives `work` up once the token is cancelled.
pub async fn unless<T>(cancelled: &CancellationToken, work: impl Future<Output = Result<T>>) -> Result<T> {
    cancelled.run_until_cancelled(work).await.unwrap_or(Err(Error::Cancelled))
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::from)?
}

/// One task may always run. Others need a permit and never wait for it, so that long work cannot hold up short.
#[derive(Debug)]
pub(crate) struct Window<T> {
    tasks: VecDeque<(JoinHandle<Result<T>>, Option<OwnedSemaphorePermit>)>,
    spare: Arc<Semaphore>,
    /// Cancelled when the window is dropped.
    closing: CancellationToken,
}

impl<T: Send + 'static> Window<T> {
    pub(crate) fn new(spare: &Arc<Semaphore>, cancelled: &CancellationToken) -> Self {
        Self { tasks: VecDeque::new(), spare: spare.clone(), closing: cancelled.child_token() }
    }

    pub(crate) fn closing(&self) -> CancellationToken {
        self.closing.clone()
    }

    /// Where there was no room, it first waits for the oldest task, and returns its result.
    pub(crate) fn push(
        &mut self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Option<T>> {
        let mut permit = None;
        let mut finished = None;
        if let Some((_, oldest)) = self.tasks.front_mut() {
            permit = self.spare.clone().try_acquire_owned().ok();
            if permit.is_none() {
                permit = oldest.take();
                finished = self.pop()?;
            }
        }
        self.tasks.push_back((crate::tally::spawn(task), permit));
        Ok(finished)
    }

    pub(crate) fn pop(&mut self) -> Result<Option<T>> {
        if self.closing.is_cancelled() {
            return Err(Error::Cancelled);
        }
        let Some((task, _permit)) = self.tasks.pop_front() else { return Ok(None) };
        Handle::current().block_on(task).map_err(anyhow::Error::from)?.map(Some)
    }
}

/// Tasks may hold files open, which their owner is about to delete or unmount.
impl<T> Drop for Window<T> {
    fn drop(&mut self) {
        self.closing.cancel();
        for (task, _) in self.tasks.drain(..) {
            drop(tokio::task::block_in_place(|| Handle::current().block_on(task)));
        }
    }
}
