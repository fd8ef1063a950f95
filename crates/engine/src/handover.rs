//! A child that a killed server had just forked holds that server's lock and port until it runs its program.

use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(10);

/// Tries again for a moment while `what` is held. Blocks, so it is only for a server that has yet to start.
pub fn once_released<T, E>(
    what: &str,
    mut take: impl FnMut() -> Result<T, E>,
    is_held: impl Fn(&E) -> bool,
) -> Result<T, E> {
    let (began, mut taken) = (Instant::now(), take());
    if taken.as_ref().is_err_and(&is_held) {
        tracing::info!("waiting for {what}, which is in use");
    }
    while taken.as_ref().is_err_and(&is_held) && began.elapsed() < PATIENCE {
        std::thread::sleep(PAUSE);
        taken = take();
    }
    taken
}
