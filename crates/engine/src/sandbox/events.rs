//! What has happened to a sandbox.

use std::collections::VecDeque;

use futures_util::stream::{self, BoxStream, StreamExt};

use super::Sandbox;
use super::turn::Turn;
use crate::admission::{MAX_PAGE, check_page};
use crate::model::{self, Event, EventKind, Reason, State};
use crate::{Error, ErrorKind, Result};

impl Sandbox {
    /// Events after the sequence number `after`, with their own.
    pub async fn events(&self, after: u32, limit: u32) -> Result<Vec<(u32, Event)>> {
        check_page(limit)?;
        if self.untold_oom_kills().is_some() {
            self.transition(|turn| async move { turn.tell_of_oom_kills().await }).await?;
        }
        self.engine.catalog.flush().await?;
        Ok(self.engine.catalog.events(&self.id(), after, limit).await?)
    }

    /// The same, and then each as it happens, until the sandbox is purged.
    pub fn follow_events(&self, after: u32) -> BoxStream<'static, Result<(u32, Event)>> {
        let start = (self.clone(), self.engine.catalog.watch_events(), VecDeque::new(), after);
        let events = stream::try_unfold(start, |(sandbox, mut news, mut ready, after)| async move {
            loop {
                if let Some((sequence, event)) = ready.pop_front() {
                    return Ok(Some(((sequence, event), (sandbox, news, ready, sequence))));
                }
                // Read first, since the last event is committed with it.
                let record = sandbox.engine.catalog.sandbox(&sandbox.id()).await?;
                ready = sandbox.events(after, MAX_PAGE).await?.into();
                if ready.is_empty()
                    && record.as_ref().is_none_or(|record| matches!(record.state, State::Purged { .. }))
                {
                    return Ok(None);
                }
                if ready.is_empty() {
                    sandbox
                        .engine
                        .require_node(&record.map_or_else(|| sandbox.record().node.clone(), |it| it.node))
                        .map_err(|_| {
                            Error::new(
                                ErrorKind::Unavailable,
                                "the sandbox has moved to another node; ask again",
                            )
                        })?;
                }
                let id = sandbox.id();
                // Having fallen behind is a reason to look too.
                let own =
                    async { while ready.is_empty() && news.recv().await.is_ok_and(|other| other != id) {} };
                let stopping =
                    || Error::new(ErrorKind::Unavailable, "the server is shutting down; ask again");
                sandbox.engine.stopping.run_until_cancelled(own).await.ok_or_else(stopping)?;
            }
        });
        events.boxed()
    }

    pub(super) fn attribute(&self, event: Event) -> Event {
        let was_asked = matches!(event.reason, Reason::Requested | Reason::Accessed);
        Event { by: self.by.as_deref().filter(|_| was_asked).map(Into::into), ..event }
    }

    /// The count so far, if events have told of fewer.
    fn untold_oom_kills(&self) -> Option<u64> {
        let record = self.record();
        let live = self.cell.live().filter(|_| record.state.has_processes())?;
        live.instance.oom_kills().ok().filter(|count| *count > record.oom_kills)
    }

    pub(crate) fn notice_oom_kills(self) {
        if self.untold_oom_kills().is_some() {
            tokio::spawn(async move {
                self.transition(|turn| async move { turn.tell_of_oom_kills().await }).await
            });
        }
    }
}

impl Turn {
    pub(super) async fn tell_of_oom_kills(&self) -> Result<()> {
        let Some(oom_kills) = self.untold_oom_kills() else { return Ok(()) };
        let record = self.draft()?;
        let detail = format!(
            "processes killed: {}; the limit is {}",
            oom_kills - record.oom_kills,
            record.resources.memory
        );
        let event = Event::now(EventKind::OutOfMemory, Reason::MemoryLimit).about(detail);
        self.announce(model::Sandbox { oom_kills, ..record }, event).await
    }
}
