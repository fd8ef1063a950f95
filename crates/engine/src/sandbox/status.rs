//! The status file, by which a program inside, or a client of any API, learns of a loss. It is a public format.

use hibernal_protocol::Request;
use jiff::Timestamp;
use serde_json::json;

use super::turn::Turn;
use crate::guest::Guest;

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
