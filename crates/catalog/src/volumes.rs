//! What is read of volumes.

use sqlx::query_scalar;

use crate::model::{SandboxId, TeamId, Volume, VolumeId};
use crate::query::parse;
use crate::{Catalog, Result};

impl Catalog {
    pub async fn volume(&self, id: &VolumeId) -> Result<Option<Volume>> {
        let query = query_scalar("SELECT record FROM volumes WHERE id = $1").bind(id.as_str());
        Ok(parse(query.fetch_optional(&self.reader).await?)?.pop())
    }

    /// By id or name.
    pub async fn volume_of(&self, team: &TeamId, reference: &str) -> Result<Option<Volume>> {
        let query = query_scalar("SELECT record FROM volumes WHERE team = $1 AND (id = $2 OR name = $2)");
        Ok(parse(query.bind(team.as_str()).bind(reference).fetch_optional(&self.reader).await?)?.pop())
    }

    pub async fn volumes(&self, team: &TeamId) -> Result<Vec<Volume>> {
        let query = query_scalar("SELECT record FROM volumes WHERE team = $1 ORDER BY name");
        parse(query.bind(team.as_str()).fetch_all(&self.reader).await?)
    }

    /// The sandboxes that mount it, and are not removed.
    pub async fn mounters(&self, volume: &VolumeId) -> Result<Vec<SandboxId>> {
        let query = query_scalar(
            "SELECT id FROM sandbox_volumes JOIN sandboxes ON id = sandbox
             WHERE volume = $1 AND state NOT IN ('removed', 'purged') ORDER BY id",
        );
        Ok(query.bind(volume.as_str()).fetch_all(&self.reader).await?.into_iter().map(SandboxId).collect())
    }
}
