//! Pausing or removing many sandboxes at once.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use hibernal_catalog::Filter;
use jiff::Timestamp;

use super::{Caller, Right};
use crate::admission::{MAX_PAGE, check_span, require};
use crate::model::{self, Depth, EventKind, StateKind};
use crate::{Ask, Engine, Error, ErrorKind, Result};

const PARALLEL: usize = 8;

/// A sandbox has to match all that is given.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    pub metadata: Vec<(String, String)>,
    pub older_than: Option<Duration>,
    /// Has to be set if nothing else is.
    pub all: bool,
}

#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BulkAction {
    Pause(Depth),
    Remove { purge: bool },
}

/// Each sandbox as it was when it was selected, and how it fared.
pub type Bulk = Vec<(model::Sandbox, Result<()>)>;

impl Engine {
    pub(crate) async fn act_on(
        self: &Arc<Self>,
        caller: &Caller,
        id: &model::SandboxId,
        action: BulkAction,
    ) -> Result<()> {
        let sandbox = self.sandbox(caller, id.as_str()).await?;
        match action {
            BulkAction::Pause(depth) => sandbox.pause(depth).await.map(drop),
            BulkAction::Remove { purge } => sandbox.remove(purge).await,
        }
    }

    /// A pause selects only sandboxes that do not sleep that deeply yet. One failure keeps no other from being tried.
    pub async fn in_bulk(
        self: &Arc<Self>,
        caller: &Caller,
        selection: Selection,
        action: BulkAction,
        is_dry_run: bool,
    ) -> Result<Bulk> {
        caller.require(Right::Manage)?;
        let Selection { metadata, older_than, all } = selection;
        require(all || !metadata.is_empty() || older_than.is_some(), || {
            "select sandboxes by metadata or by age, or ask for all".into()
        })?;
        older_than.map(check_span).transpose()?;
        let (kind, states) = match action {
            BulkAction::Pause(depth) => (EventKind::BulkPaused, &StateKind::PRESENT[..=depth as usize]),
            BulkAction::Remove { .. } => (EventKind::BulkRemoved, &StateKind::PRESENT[..]),
        };
        let mut terms: String =
            metadata.iter().map(|(key, value)| format!(", with {key}={value:.100}")).collect();
        terms.extend(older_than.map(|age| format!(", older than {}", humantime::format_duration(age))));
        let (mut filter, mut found) =
            (Filter { states: states.into(), metadata, ..Filter::default() }, Vec::new());
        let newest = Timestamp::now() - older_than.unwrap_or_default();
        loop {
            let page = self.list(caller, &filter, MAX_PAGE).await?;
            found.extend(page.items.into_iter().filter(|record| record.created_at <= newest));
            filter.after = page.next;
            if filter.after.is_none() {
                break;
            }
        }
        if is_dry_run {
            return Ok(found.into_iter().map(|record| (record, Ok(()))).collect());
        }
        let (engine, caller) = (self.clone(), caller.clone());
        self.finish(async move {
            engine.log_act(&caller, kind, format!("{} sandboxes{terms}", found.len())).await?;
            let (engine, caller) = (&engine, &caller);
            let act = |record: model::Sandbox| async move {
                let outcome = match engine.act_on(caller, &record.id, action).await {
                    Err(Error { kind: ErrorKind::Elsewhere(address), .. }) => {
                        engine
                            .ask(
                                address,
                                Ask::Act { key: caller.key.id.clone(), sandbox: record.id.clone(), action },
                            )
                            .await
                    }
                    outcome => outcome,
                };
                (record, outcome)
            };
            Ok(stream::iter(found).map(act).buffered(PARALLEL).collect().await)
        })
        .await
    }
}
