//! Telling of a loss: by the status file, which is a public format that a program inside or a client of any API can
//! read, and once to the agent that works in the sandbox.

use hibernal_protocol::Request;
use jiff::Timestamp;
use serde_json::json;

use super::turn::Turn;
use crate::guest::Guest;

use super::Sandbox;
use crate::Result;
use crate::model::{Recovery, Told};

#[derive(Debug)]
pub struct News {
    /// It has been booted, so the processes that it had are gone.
    pub has_booted: bool,
    pub recovery: Option<Recovery>,
}

impl Sandbox {
    /// What has happened since this was last called, if anything.
    pub async fn take_news(&self) -> Result<Option<News>> {
        let now = |record: &crate::model::Sandbox| Told {
            boots: record.boots,
            recovery: record.recovery.as_ref().map(|it| it.at).or(record.told.recovery),
        };
        if now(&self.record()) == self.record().told {
            return Ok(None);
        }
        self.transition(move |turn| async move {
            let mut record = turn.draft()?;
            let (before, told) = (record.told, now(&record));
            let recovery = record.recovery.clone().filter(|_| before.recovery != told.recovery);
            record.told = told;
            turn.save(record, Vec::new()).await?;
            Ok((before != told).then_some(News { has_booted: before.boots != told.boots, recovery }))
        })
        .await
    }
}

impl Turn {
    /// It does not wait for the guest, which serves calls in the order in which they begin.
    pub(super) async fn brief(&self, guest: &Guest, memory_kept: bool) {
        let record = self.record();
        let recovery = record.recovery.as_ref().map(|recovery| {
            let save = recovery
                .save
                .as_ref()
                .map(|save| json!({ "id": save.id, "at": save.at, "memory": save.memory }));
            json!({ "at": recovery.at, "reason": recovery.reason, "save": save })
        });
        let status = json!({
            "id": record.id,
            "boots": record.boots,
            "started_at": Timestamp::now(),
            "memory_kept": memory_kept,
            "recovery": recovery,
        });
        // A guest that has gone is noticed by whoever needs it.
        if let Ok(mut call) = guest.begin(&Request::Status(format!("{status}\n"))).await {
            tokio::spawn(async move { call.reply::<()>().await });
        }
    }
}
