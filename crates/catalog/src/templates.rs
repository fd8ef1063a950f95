//! Templates, their tags and builds, and the cache of builds: what is written of them, and read.

use jiff::Timestamp;
use serde_json::to_string as json;
use sqlx::{AnyConnection, query, query_as, query_scalar};

use crate::model::{Build, LogLine, NodeId, SubvolumeId, Tag, TeamId, Template};
use crate::query::parse;
use crate::{Catalog, Change, Result};

#[derive(Debug)]
pub enum TemplateChange {
    AddCopy(NodeId, SubvolumeId),
    /// For a template that is unused. It is deleted too unless another node has a copy, and so may be about to use it.
    /// The copies of nodes that are lost then become disposable.
    DropCopy(NodeId, SubvolumeId),
    /// Takes the name and tag from any template that has them.
    Tag(Tag),
    Untag(Tag),
    PutBuild(Build, Vec<LogLine>),
    /// Keeps the team's newest.
    TrimBuilds {
        team: TeamId,
        keep: u32,
    },
    ForgetBuilds {
        team: TeamId,
        name: String,
    },
    Cache {
        node: NodeId,
        team: TeamId,
        subvolume: SubvolumeId,
    },
    /// Does nothing unless the subvolume is cached.
    PutKey {
        key: String,
        subvolume: SubvolumeId,
        note: String,
    },
    Touch(SubvolumeId),
    Evict(SubvolumeId),
}

impl TemplateChange {
    pub(crate) async fn apply(&self, db: &mut AnyConnection) -> Result<()> {
        let now = Timestamp::now().as_microsecond();
        let statement = match self {
            Self::AddCopy(node, id) => {
                query("INSERT INTO template_copies (template, node) VALUES ($1, $2) ON CONFLICT DO NOTHING")
                    .bind(id.column())
                    .bind(node.as_str())
            }
            Self::DropCopy(node, id) => return drop_copy(db, node, *id).await,
            Self::Tag(tag) => query(
                "INSERT INTO tags (team, name, tag, template, record) VALUES ($1, $2, $3, $4, $5)
                 ON CONFLICT (team, name, tag) DO UPDATE SET template = excluded.template, record = excluded.record",
            )
            .bind(tag.team.as_str())
            .bind(&tag.name)
            .bind(&tag.tag)
            .bind(tag.template.column())
            .bind(json(tag)?),
            Self::Untag(tag) => query("DELETE FROM tags WHERE team = $1 AND name = $2 AND tag = $3")
                .bind(tag.team.as_str())
                .bind(&tag.name)
                .bind(&tag.tag),
            Self::PutBuild(build, log) => query(
                "INSERT INTO builds (id, team, name, created_at, record, log) VALUES ($1, $2, $3, $4, $5, $6)
                 ON CONFLICT (id) DO UPDATE SET record = excluded.record, log = excluded.log",
            )
            .bind(build.id.as_str())
            .bind(build.team.as_str())
            .bind(&build.name)
            .bind(build.created_at.as_microsecond())
            .bind(json(build)?)
            .bind(json(log)?),
            Self::TrimBuilds { team, keep } => query(
                "DELETE FROM builds WHERE team = $1 AND created_at <=
                 (SELECT created_at FROM builds WHERE team = $1 ORDER BY created_at DESC LIMIT 1 OFFSET $2)",
            )
            .bind(team.as_str())
            .bind(i64::from(*keep)),
            Self::ForgetBuilds { team, name } => {
                query("DELETE FROM builds WHERE team = $1 AND name = $2").bind(team.as_str()).bind(name)
            }
            Self::Cache { node, team, subvolume } => {
                query("INSERT INTO cached_subvolumes (id, node, team, used_at) VALUES ($1, $2, $3, $4)")
                    .bind(subvolume.column())
                    .bind(node.as_str())
                    .bind(team.as_str())
                    .bind(now)
            }
            Self::PutKey { key, subvolume, note } => query(
                "INSERT INTO cache_keys (node, key, subvolume, note)
                 SELECT node, $2, id, $3 FROM cached_subvolumes WHERE id = $1
                 ON CONFLICT (node, key) DO UPDATE SET subvolume = excluded.subvolume, note = excluded.note",
            )
            .bind(subvolume.column())
            .bind(key)
            .bind(note),
            Self::Touch(id) => query("UPDATE cached_subvolumes SET used_at = $2 WHERE id = $1").bind(id.column()).bind(now),
            Self::Evict(id) => query("DELETE FROM cached_subvolumes WHERE id = $1").bind(id.column()),
        };
        Ok(statement.execute(db).await.map(drop)?)
    }
}

/// The nodes that have the template of the query around it, and are not lost.
macro_rules! live_copies {
    () => {
        "SELECT node FROM template_copies WHERE template = templates.id
         AND node NOT IN (SELECT node FROM members WHERE state IN ('lost', 'gone'))"
    };
}

async fn drop_copy(db: &mut AnyConnection, node: &NodeId, id: SubvolumeId) -> Result<()> {
    let own = query("DELETE FROM template_copies WHERE template = $1 AND node = $2");
    own.bind(id.column()).bind(node.as_str()).execute(&mut *db).await?;
    let others = query_scalar("SELECT node FROM template_copies WHERE template = $1");
    let others: Vec<String> = others.bind(id.column()).fetch_all(&mut *db).await?;
    let delete = query(concat!("DELETE FROM templates WHERE id = $1 AND NOT EXISTS (", live_copies!(), ")"));
    if delete.bind(id.column()).execute(&mut *db).await?.rows_affected() > 0 {
        for node in others {
            Box::pin(Change::MarkDisposable(NodeId(node), id).apply(db)).await?;
        }
    }
    Ok(())
}

impl Catalog {
    pub async fn holders(&self, template: SubvolumeId) -> Result<Vec<NodeId>> {
        let query =
            query_scalar("SELECT node FROM template_copies WHERE template = $1").bind(template.column());
        Ok(query.fetch_all(&self.reader).await?.into_iter().map(NodeId).collect())
    }

    pub async fn template(&self, team: &TeamId, name: &str, tag: &str) -> Result<Option<Template>> {
        let query = query_scalar(
            "SELECT record FROM templates WHERE id = (SELECT template FROM tags WHERE team = $1 AND name = $2 AND tag = $3)",
        );
        Ok(parse(query.bind(team.as_str()).bind(name).bind(tag).fetch_optional(&self.reader).await?)?.pop())
    }

    pub async fn template_by_id(&self, id: SubvolumeId) -> Result<Option<Template>> {
        let query = query_scalar("SELECT record FROM templates WHERE id = $1").bind(id.column());
        Ok(parse(query.fetch_optional(&self.reader).await?)?.pop())
    }

    /// Those without a tag too.
    pub async fn templates(&self, team: &TeamId) -> Result<Vec<Template>> {
        let query = query_scalar("SELECT record FROM templates WHERE team = $1 ORDER BY id");
        parse(query.bind(team.as_str()).fetch_all(&self.reader).await?)
    }

    /// Of one name, or of all.
    pub async fn tags(&self, team: &TeamId, name: Option<&str>) -> Result<Vec<Tag>> {
        let query = query_scalar(
            "SELECT record FROM tags WHERE team = $1 AND name = COALESCE($2, name) ORDER BY name, tag",
        );
        parse(query.bind(team.as_str()).bind(name).fetch_all(&self.reader).await?)
    }

    /// Templates that have no tag, no sandbox and no snapshot, and that this node has or else none.
    pub async fn unused_templates(&self, node: &NodeId) -> Result<Vec<Template>> {
        let query = query_scalar(concat!(
            "SELECT record FROM templates WHERE NOT EXISTS (SELECT 1 FROM tags WHERE template = templates.id)
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE template = templates.id)
             AND NOT EXISTS (SELECT 1 FROM snapshots WHERE template = templates.id) AND ($1 IN (",
            live_copies!(),
            ") OR NOT EXISTS (",
            live_copies!(),
            "))"
        ))
        .bind(node.as_str());
        parse(query.fetch_all(&self.reader).await?)
    }

    pub async fn build(&self, team: &TeamId, id: &str) -> Result<Option<Build>> {
        let query = query_scalar("SELECT record FROM builds WHERE team = $1 AND id = $2");
        Ok(parse(query.bind(team.as_str()).bind(id).fetch_optional(&self.reader).await?)?.pop())
    }

    pub async fn build_log(&self, build: &Build) -> Result<Vec<LogLine>> {
        let query = query_scalar("SELECT log FROM builds WHERE id = $1").bind(build.id.as_str());
        Ok(parse(query.fetch_optional(&self.reader).await?)?.pop().unwrap_or_default())
    }

    /// Of one name, or of all. Newest first.
    pub async fn builds(&self, team: &TeamId, name: Option<&str>) -> Result<Vec<Build>> {
        let query = query_scalar(
            "SELECT record FROM builds WHERE team = $1 AND name = COALESCE($2, name) ORDER BY created_at DESC",
        );
        parse(query.bind(team.as_str()).bind(name).fetch_all(&self.reader).await?)
    }

    /// With the key's note.
    pub async fn cached(&self, node: &NodeId, key: &str) -> Result<Option<(SubvolumeId, String)>> {
        let query = query_as("SELECT subvolume, note FROM cache_keys WHERE node = $1 AND key = $2");
        let row: Option<(i64, String)> =
            query.bind(node.as_str()).bind(key).fetch_optional(&self.reader).await?;
        Ok(row.map(|(id, note)| (SubvolumeId(id as u64), note)))
    }

    /// Of one team, or of all.
    pub async fn cached_before(
        &self,
        node: &NodeId,
        team: Option<&TeamId>,
        time: Timestamp,
    ) -> Result<Vec<SubvolumeId>> {
        let query = query_scalar(
            "SELECT id FROM cached_subvolumes WHERE node = $1 AND team = COALESCE($2, team) AND used_at < $3",
        );
        let query = query.bind(node.as_str()).bind(team.map(TeamId::as_str)).bind(time.as_microsecond());
        Ok(query.fetch_all(&self.reader).await?.into_iter().map(|id: i64| SubvolumeId(id as u64)).collect())
    }
}
