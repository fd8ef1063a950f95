//! Counting the requests that a piece of work makes, however deep in it they are made.

use std::sync::Arc;

use parking_lot::Mutex;

tokio::task_local! {
    static TALLY: Arc<Mutex<Requests>>;
}

/// In the classes that providers bill. None bills a delete, and what their client tries again is not seen.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Requests {
    /// GET and HEAD.
    pub reads: u64,
    /// PUT and LIST.
    pub writes: u64,
    pub uploaded_bytes: u64,
}

/// Work within it that has a tally of its own is left out.
pub async fn tally<T>(work: impl Future<Output = T>) -> (T, Requests) {
    let requests = Arc::<Mutex<Requests>>::default();
    let value = TALLY.scope(requests.clone(), work).await;
    (value, *requests.lock())
}

/// A task whose requests count as the caller's.
pub(crate) fn spawn<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> tokio::task::JoinHandle<T> {
    tokio::spawn(TALLY.scope(TALLY.try_with(Arc::clone).unwrap_or_default(), work))
}

pub(crate) fn count(add: impl FnOnce(&mut Requests)) {
    // It fails only for work that nobody counts.
    let _ = TALLY.try_with(|requests| add(&mut requests.lock()));
}
