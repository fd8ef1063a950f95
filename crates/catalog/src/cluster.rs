//! What the nodes of a cluster share: their own records, locks, notes, and claims to what a node has left.

use std::time::Duration;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::to_string as json;
use sqlx::{AnyConnection, query, query_as, query_scalar};

use crate::model::{Member, MemberState, NodeId, SandboxId, Snapshot, Volume, VolumeId, word};
use crate::query::parse;
use crate::{Catalog, Error, Result};

/// For a node that never comes back to read them.
const NOTES_KEPT: Duration = Duration::from_hours(30 * 24);

/// Those that name a condition fail with [`Error::Contended`] unless it holds.
#[derive(Debug)]
pub enum ClusterChange {
    /// Also ends the node's locks. A single server whose catalog this was becomes a member, and so can be lost.
    Join(Member),
    Report(Member),
    /// If the member is still in that life and state, which it then stays until the commit.
    Expect(Member),
    /// If it is still in that life, and not lost yet. From here on that process commits nothing.
    Lose(Member),
    /// If no other node holds it.
    Lock(String, NodeId),
    Unlock(String, NodeId),
    /// The record is JSON that only the engine reads.
    AddNote {
        node: NodeId,
        id: String,
        record: String,
    },
    DropNote(NodeId, String),
    /// If that node has it, which stays so until the commit. So are the next two.
    ClaimSandbox(SandboxId, NodeId),
    ClaimVolume(VolumeId, NodeId),
    ClaimSnapshot(Box<Snapshot>),
}

impl ClusterChange {
    pub(crate) async fn apply(&self, db: &mut AnyConnection) -> Result<()> {
        let about = |sql: &'static str, member: &Member| {
            query(sql)
                .bind(member.node.to_string())
                .bind(member.life.as_microsecond())
                .bind(word(&member.state))
        };
        let unlock_all = |node: &NodeId| query("DELETE FROM locks WHERE node = $1").bind(node.to_string());
        let condition = match self {
            Self::Join(member) => {
                unlock_all(&member.node).execute(&mut *db).await?;
                let all = "INSERT INTO members (node, life, state, record)
                           SELECT id, 0, 'up', 'null' FROM nodes WHERE id <> $1 ON CONFLICT DO NOTHING";
                query(all).bind(member.node.as_str()).execute(&mut *db).await?;
                let join = "INSERT INTO members (node, life, state, record) VALUES ($1, $2, $3, $4) ON CONFLICT (node)
                            DO UPDATE SET life = excluded.life, state = excluded.state, record = excluded.record";
                about(join, member).bind(json(&member.facts)?)
            }
            Self::Report(member) => {
                about("UPDATE members SET state = $3, record = $4 WHERE node = $1 AND life = $2", member)
                    .bind(json(&member.facts)?)
            }
            Self::Expect(member) => {
                about("UPDATE members SET life = life WHERE node = $1 AND life = $2 AND state = $3", member)
            }
            Self::Lose(member) => {
                // First, as it is in that node's own transactions.
                let fence = query("UPDATE writers SET is_fenced = 1 WHERE node = $1");
                fence.bind(member.node.as_str()).execute(&mut *db).await?;
                unlock_all(&member.node).execute(&mut *db).await?;
                let old = (Timestamp::now() - NOTES_KEPT).as_microsecond();
                query("DELETE FROM notes WHERE created_at < $1").bind(old).execute(&mut *db).await?;
                let lose = "UPDATE members SET state = $3 WHERE node = $1 AND life = $2 AND state NOT IN ('lost', 'gone')";
                about(lose, &Member { state: MemberState::Lost, ..member.clone() })
            }
            Self::Lock(name, node) => query(
                "INSERT INTO locks (name, node) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET node = $2 WHERE locks.node = $2",
            )
            .bind(name)
            .bind(node.as_str()),
            Self::Unlock(name, node) => {
                let unlock = query("DELETE FROM locks WHERE name = $1 AND node = $2").bind(name);
                return Ok(unlock.bind(node.as_str()).execute(db).await.map(drop)?);
            }
            Self::AddNote { node, id, record } => {
                query("INSERT INTO notes (node, id, created_at, record) VALUES ($1, $2, $3, $4)")
                    .bind(node.as_str())
                    .bind(id)
                    .bind(Timestamp::now().as_microsecond())
                    .bind(record)
            }
            Self::DropNote(node, id) => {
                let delete = query("DELETE FROM notes WHERE node = $1 AND id = $2").bind(node.as_str());
                return Ok(delete.bind(id).execute(db).await.map(drop)?);
            }
            Self::ClaimSandbox(id, node) => {
                query("UPDATE sandboxes SET node = node WHERE id = $1 AND node = $2").bind(id.as_str()).bind(node.as_str())
            }
            Self::ClaimVolume(id, node) => {
                query("UPDATE volumes SET node = node WHERE id = $1 AND node = $2").bind(id.as_str()).bind(node.as_str())
            }
            Self::ClaimSnapshot(it) => query("UPDATE snapshots SET node = node WHERE id = $1 AND node = $2")
                .bind(it.id.as_str())
                .bind(it.node.as_str()),
        };
        if condition.execute(db).await?.rows_affected() > 0 { Ok(()) } else { Err(Error::Contended) }
    }
}

/// All that is one node's.
#[derive(Debug, Default)]
pub struct Holdings {
    /// Those that count as running come first.
    pub sandboxes: Vec<SandboxId>,
    pub volumes: Vec<Volume>,
    pub snapshots: Vec<Snapshot>,
}

fn member((node, life, state, record): (String, i64, String, String)) -> Result<Member> {
    let (state, facts) = (serde_json::from_value(state.into())?, serde_json::from_str(&record)?);
    Ok(Member {
        node: NodeId(node),
        life: Timestamp::from_microsecond(life).unwrap_or_default(),
        state,
        facts,
    })
}

impl Catalog {
    /// Of those that are gone, only `own`.
    pub async fn members(&self, own: &NodeId) -> Result<Vec<Member>> {
        let query = query_as(
            "SELECT node, life, state, record FROM members WHERE state <> 'gone' OR node = $1 ORDER BY node",
        );
        query.bind(own.as_str()).fetch_all(&self.reader).await?.into_iter().map(member).collect()
    }

    /// With their ids, oldest first.
    pub async fn notes<T: DeserializeOwned>(&self, node: &NodeId) -> Result<Vec<(String, T)>> {
        let query = query_as("SELECT id, record FROM notes WHERE node = $1 ORDER BY created_at");
        let rows: Vec<(String, String)> = query.bind(node.as_str()).fetch_all(&self.reader).await?;
        rows.into_iter().map(|(id, record)| Ok((id, serde_json::from_str(&record)?))).collect()
    }

    /// The node's sandboxes that ought to be running, and are not.
    pub async fn to_resume(&self, node: &NodeId) -> Result<Vec<SandboxId>> {
        let query =
            query_scalar("SELECT id FROM sandboxes WHERE node = $1 AND cpus > 0 AND state <> 'running'");
        Ok(query.bind(node.as_str()).fetch_all(&self.reader).await?.into_iter().map(SandboxId).collect())
    }

    pub async fn holdings_of(&self, node: &NodeId) -> Result<Holdings> {
        let of = |sql: &'static str| query_scalar(sql).bind(node.as_str()).fetch_all(&self.reader);
        let sandboxes = of("SELECT id FROM sandboxes WHERE node = $1 ORDER BY cpus = 0").await?;
        Ok(Holdings {
            sandboxes: sandboxes.into_iter().map(SandboxId).collect(),
            volumes: parse(of("SELECT record FROM volumes WHERE node = $1").await?)?,
            snapshots: parse(of("SELECT record FROM snapshots WHERE node = $1").await?)?,
        })
    }

    /// Whether a sandbox that has processes on that node mounts it.
    pub async fn is_in_use(&self, volume: &Volume) -> Result<bool> {
        let query = query(
            "SELECT id FROM sandbox_volumes JOIN sandboxes ON id = sandbox
             WHERE volume = $1 AND node = $2 AND state IN ('running', 'frozen') LIMIT 1",
        );
        Ok(query
            .bind(volume.id.as_str())
            .bind(volume.node.as_str())
            .fetch_optional(&self.reader)
            .await?
            .is_some())
    }
}
