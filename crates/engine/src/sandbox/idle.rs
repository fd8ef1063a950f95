//! Sleeping when idle, and the other limits on a sandbox's time.

use std::time::Duration;

use hibernal_catalog::as_a_whole;
use hibernal_protocol::{Activity, Request};
use jiff::Timestamp;

use super::Sandbox;
use crate::Result;
use crate::activity::{self, Awake, Cause};
use crate::admission::{check_limits, check_saving, from_now};
use crate::model::{Depth, Reason, SaveSettings, State, TimeLimits, Wake};

/// A guest that takes longer to say what runs is asked again later.
const PATIENCE: Duration = Duration::from_secs(2);
/// This long without activity is idle enough when the host is full.
const QUIET: Duration = Duration::from_secs(2);

impl Sandbox {
    /// `None` unless the sandbox runs. Asking is no activity.
    pub async fn awake(&self) -> Option<Awake> {
        let guest = self.connected_guest()?;
        let inside: Activity =
            tokio::time::timeout(PATIENCE, guest.call(&Request::Activity)).await.ok()?.ok()?;
        let (ledger, record, now) = (&self.cell.activity, self.record(), Timestamp::now());
        let time = |millis: Option<i64>| Timestamp::from_millisecond(millis?).ok();
        if inside.running_commands > 0 {
            ledger.note(now, Cause::Command);
            return Some(Awake { cause: Cause::Command, until: None });
        }
        if let Some(exit) = time(inside.last_exit_ms) {
            ledger.note(exit.min(now), Cause::Command);
        }
        let Some((at, cause)) = ledger.last() else {
            return Some(Awake { cause: Cause::Request, until: None });
        };
        let until = record.limits.idle.map(|idle| at + idle);
        Some(match record.held_until.max(time(inside.held_until_ms)).filter(|held| *held > now) {
            Some(held) => Awake { cause: Cause::Hold, until: until.map(|until| until.max(held)) },
            None => Awake { cause, until },
        })
    }

    pub(crate) async fn sleep_if_idle(&self) -> Result<()> {
        let is_over = |awake: Option<Awake>| {
            awake.and_then(|awake| awake.until).is_some_and(|at| at <= Timestamp::now())
        };
        if self.engine.catalog.reachable_since().is_err() || !is_over(self.awake().await) {
            return Ok(());
        }
        self.transition(move |turn| async move {
            activity::sample(&turn.cell, Duration::ZERO);
            let (Some(idle), Some(live)) = (turn.record().limits.idle, turn.cell.live()) else {
                return Ok(());
            };
            // A request that begins from here on finds no guest, waits for this turn, and wakes the sandbox.
            if is_over(turn.awake().await) && turn.cell.activity.if_quiet_for(idle, || turn.disconnect(&live))
            {
                turn.sleep(Depth::Frozen, Reason::Idle).await?;
            }
            Ok(())
        })
        .await
    }

    /// Goes to sleep early, if the sandbox is frozen already, or is idle and will wake again by itself. It waits for
    /// no turn, since the caller may hold another's.
    pub(crate) async fn make_way(&self, depth: Depth, reason: Reason) -> bool {
        let Some((turn, live)) = self.try_turn().zip(self.live()) else { return false };
        let record = turn.record();
        let can_go = match record.state {
            _ if !record.can_keep_memory() || record.dump_failure.is_some() => false,
            State::Frozen => depth != Depth::Frozen,
            State::Running if record.limits.idle.is_some() && record.wake != Wake::Never => {
                activity::sample(&turn.cell, Duration::ZERO);
                turn.cell.activity.if_quiet_for(QUIET, || ())
                    && turn
                        .awake()
                        .await
                        .is_some_and(|awake| awake.until.is_some() && awake.cause != Cause::Hold)
                    && turn.cell.activity.if_quiet_for(QUIET, || turn.disconnect(&live))
            }
            _ => false,
        };
        if !can_go {
            return false;
        }
        let has_gone = as_a_whole(turn.sleep(depth, reason)).await.unwrap_or(false);
        turn.attend().await;
        has_gone
    }

    /// Keeps idleness from putting the sandbox to sleep for this long. It wakes nothing, and zero ends a hold.
    pub async fn hold(&self, duration: Duration) -> Result<()> {
        self.transition(move |turn| async move {
            let mut record = turn.draft()?;
            record.held_until = Some(from_now(duration)?).filter(|_| !duration.is_zero());
            turn.save(record, Vec::new()).await
        })
        .await
    }

    pub async fn change_settings(
        &self,
        wake: Option<Wake>,
        change: impl FnOnce(&mut TimeLimits) + Send + 'static,
        change_saving: impl FnOnce(&mut SaveSettings) + Send + 'static,
    ) -> Result<()> {
        self.transition(move |turn| async move {
            let mut record = turn.draft()?;
            change(&mut record.limits);
            change_saving(&mut record.saving);
            check_limits(record.limits).and(check_saving(&record.saving))?;
            crate::isolation::check_saving(record.isolation, &record.saving)?;
            if record.saving.max_lag != turn.record().saving.max_lag {
                turn.engine.check_can_hold(&record.saving)?;
            }
            record.limits.idle.take_if(|idle| idle.is_zero());
            turn.engine.check_ceilings(&record.team, turn.record().limits, record.limits)?;
            record.wake = wake.unwrap_or(record.wake);
            if record.state == State::Running && turn.record().limits.idle.is_none() {
                // Traffic and CPU use were not being watched until now.
                turn.cell.activity.restart();
            }
            turn.save(record, Vec::new()).await
        })
        .await
    }
}
