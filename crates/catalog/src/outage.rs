//! What happens to work while the database is away. New work is refused. Work that has committed something waits, since
//! the catalog then promises what the rest of it does.

use std::cell::Cell;

use jiff::Timestamp;

/// Since when the database has been there, or why it is away.
pub(crate) type Reach = tokio::sync::watch::Receiver<Result<Timestamp, String>>;

tokio::task_local! {
    static HAS_BEGUN: Cell<bool>;
}

/// From its first commit on, `work` waits for the database instead of failing. So does work that it starts this way.
pub fn as_a_whole<F: Future>(work: F) -> impl Future<Output = F::Output> {
    HAS_BEGUN.scope(Cell::new(must_wait()), work)
}

pub(crate) fn must_wait() -> bool {
    HAS_BEGUN.try_with(Cell::get).unwrap_or(false)
}

pub(crate) fn note_commit() {
    let _ = HAS_BEGUN.try_with(|has_begun| has_begun.set(true));
}

pub(crate) async fn until_back(mut reach: Reach) {
    drop(reach.wait_for(Result::is_ok).await);
}

/// Returns the cause.
pub(crate) async fn until_away(mut reach: Reach) -> String {
    let cause = reach.wait_for(Result::is_err).await.ok().and_then(|reach| reach.clone().err());
    cause.unwrap_or_else(|| "its writer has stopped".into())
}
