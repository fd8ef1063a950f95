//! Waiting for services to be ready.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use futures_util::future::join_all;
use hibernal_protocol::{CommandSpec, Request, Scope, Timeout, Until};

use super::output::attachment;

use super::turn::Turn;
use super::{Output, substitute_for};
use crate::guest::Guest;
use crate::model::{CommandId, Service};
use crate::registry::Live;
use crate::{Error, Result};

/// After this long, commands run although a service is not ready, since one may be needed to mend it.
pub(crate) const READY_AFTER_BOOT: Duration = Duration::from_secs(60);
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const NOT_FOUND: u8 = 127;
const KEPT_OUTPUT: usize = 1000;

/// Repeats the service's ready command, if it has one, until that succeeds. `run` is how the service was started.
pub(crate) async fn await_ready(
    guest: &Guest,
    run: CommandSpec,
    service: &Service,
    patience: Duration,
) -> Result<()> {
    let (Some(argv), began) = (&service.ready, Instant::now()) else { return Ok(()) };
    loop {
        let spec = CommandSpec {
            id: CommandId::random().to_string(),
            argv: argv.clone(),
            substitute: substitute_for(argv),
            tag: None,
            // So that it counts as no activity.
            service: run.service.as_ref().map(|name| format!("{name}:ready")),
            timeout: Some(Timeout {
                millis: patience.saturating_sub(began.elapsed()).as_millis() as u64,
                scope: Scope::Tree,
            }),
            ..run.clone()
        };
        let mut output =
            attachment(guest.begin(&Request::Start { spec, until: Until::Exit }).await?).await?.output;
        let (mut said, mut code) = (Vec::new(), NOT_FOUND);
        while let Some(next) = output.try_next().await? {
            match next {
                Output::Data { data, .. } => said.extend(data.iter().take(KEPT_OUTPUT - said.len())),
                Output::Exited(exit) => code = exit.status.shell_code(),
                Output::Lost { .. } | Output::Interrupted(_) => {}
            }
        }
        if code == 0 {
            return Ok(());
        }
        if code == NOT_FOUND || began.elapsed() >= patience {
            let (seconds, said) = (began.elapsed().as_secs(), String::from_utf8_lossy(&said));
            return Err(Error::invalid(format!(
                "after {seconds} s the ready command exits with code {code}. {}",
                said.trim()
            )));
        }
        tokio::time::sleep((began.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }
}

impl Turn {
    /// For a sandbox that has just booted.
    pub(super) fn watch_readiness(&self, live: Arc<Live>, guest: Guest) {
        let (engine, record) = (self.engine.clone(), self.record());
        let mut awaited = record.services.clone();
        awaited.retain(|_, service| service.ready.is_some() && self.engine.starts(service));
        let Some(Ok(env)) = (!awaited.is_empty()).then(|| self.env()) else { return live.ready.cancel() };
        tokio::spawn(async move {
            let waits = awaited.iter().map(|(name, service)| {
                await_ready(
                    &guest,
                    engine.service_spec(&record.team, (name, service), &record.profile, env.clone()),
                    service,
                    READY_AFTER_BOOT,
                )
            });
            let outcomes =
                tokio::time::timeout(2 * READY_AFTER_BOOT, join_all(waits)).await.unwrap_or_default();
            for error in outcomes.into_iter().filter_map(Result::err) {
                tracing::info!(sandbox = %record.id, "a service is not ready: {error}");
            }
            live.ready.cancel();
        });
    }
}
