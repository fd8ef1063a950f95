//! What is read from the catalog in order to keep a store up to date.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use sqlx::{query_as, query_scalar};

use crate::model::{NodeId, Sandbox, SubvolumeId};
use crate::query::parse;
use crate::{Catalog, Mark, Result};

impl Catalog {
    pub async fn membership<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let query = query_scalar("SELECT record FROM membership");
        Ok(parse(query.fetch_optional(&self.reader).await?)?.pop())
    }

    pub async fn stored<T: DeserializeOwned>(&self, id: SubvolumeId) -> Result<Option<T>> {
        let query = query_scalar("SELECT record FROM stored_subvolumes WHERE id = $1").bind(id.column());
        Ok(parse(query.fetch_optional(&self.reader).await?)?.pop())
    }

    pub async fn unsaved(&self, node: &NodeId) -> Result<Vec<Mark>> {
        let query = query_as("SELECT subject, marked_at FROM unsaved WHERE node = $1").bind(node.as_str());
        let mark = |(subject, at)| Mark {
            node: node.clone(),
            subject,
            at: Timestamp::from_microsecond(at).unwrap_or_default(),
        };
        Ok(query.fetch_all(&self.reader).await?.into_iter().map(mark).collect())
    }

    pub async fn is_unsaved(&self, node: &NodeId, subject: &str) -> Result<bool> {
        let query = sqlx::query("SELECT subject FROM unsaved WHERE node = $1 AND subject = $2");
        Ok(query.bind(node.as_str()).bind(subject).fetch_optional(&self.reader).await?.is_some())
    }

    pub async fn unsaved_anywhere(&self) -> Result<Vec<String>> {
        Ok(query_scalar("SELECT subject FROM unsaved").fetch_all(&self.reader).await?)
    }

    /// Those that have been hibernated or stopped since before that time, the longest first.
    pub async fn on_disk_since(&self, node: &NodeId, time: Timestamp, limit: u32) -> Result<Vec<Sandbox>> {
        let query = query_scalar(
            "SELECT record FROM sandboxes WHERE node = $1 AND state IN ('hibernated', 'stopped') AND changed_at < $2
             ORDER BY changed_at LIMIT $3",
        );
        let query = query.bind(node.as_str()).bind(time.as_microsecond()).bind(i64::from(limit));
        parse(query.fetch_all(&self.reader).await?)
    }
}
