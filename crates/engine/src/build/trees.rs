//! Root directories in the making. Each is a subvolume like a template's, and a helper does whatever touches its files.

use std::path::PathBuf;
use std::sync::Arc;

use hibernal_disk::Kind;
use hibernal_protocol::HOSTNAME;
use hibernal_protocol::PATH_VARIABLE;
use hibernal_runtime::container::tree::{self, Edit, Input, Otherwise, Refusal, Unpack, Unpacked};
use serde_json::json;
use tokio::io::AsyncRead;

use crate::admission::require;
use crate::cache::Key;
use crate::model::{Size, SubvolumeId, TeamId};
use crate::subvolumes::Scratch;
use crate::{Caller, Engine, Error, Result};

pub(super) const MAX_TEMPLATE: Size = Size::gib(64);

/// These are the same in every sandbox, so they are ordinary files of the template that a sandbox may edit.
pub(super) fn common_files() -> Vec<(PathBuf, String)> {
    vec![
        ("/etc/hostname".into(), format!("{HOSTNAME}\n")),
        (
            "/etc/hosts".into(),
            format!("127.0.0.1 localhost\n127.0.1.1 {HOSTNAME}\n::1 localhost ip6-localhost\n"),
        ),
        resolver_file(),
        // E2B's SDKs run every command in a login shell, and /etc/profile would undo an image's PATH.
        ("/etc/profile.d/00-hibernal.sh".into(), format!("PATH=${{{PATH_VARIABLE}:-$PATH}}\n")),
    ]
}

pub(super) fn resolver_file() -> (PathBuf, String) {
    ("/etc/resolv.conf".into(), format!("nameserver {}\n", hibernal_net::GATEWAY))
}

pub(super) fn files_key(team: &TeamId, hash: &str) -> Key {
    Key::new(team, json!(["files", hash]))
}

impl Engine {
    /// It is empty, or has the files of `source`.
    pub(super) async fn begin_tree(&self, source: Option<SubvolumeId>) -> Result<Scratch> {
        let scratch = self.reserve().await?;
        let id = scratch.id.0;
        self.with_pool(move |pool| pool.begin_template(id, source.map(|source| source.0), MAX_TEMPLATE.0))
            .await?;
        Ok(scratch)
    }

    pub(super) async fn edit(&self, id: SubvolumeId, edit: &Edit, input: Input<'_>) -> Result<String> {
        self.unless_refused(tree::edit(&self.pool.top(Kind::Template, id.0), edit, input)).await
    }

    async fn unless_refused<T>(
        &self,
        work: impl Future<Output = anyhow::Result<std::result::Result<T, Refusal>>>,
    ) -> Result<T> {
        match self.stopping.run_until_cancelled(work).await.ok_or_else(Error::shutting_down)?? {
            Ok(answer) => Ok(answer),
            Err(Refusal(reason)) => self.require_room().await.and(Err(Error::invalid(reason))),
        }
    }

    /// Makes the subvolume `id`, and unless the archive goes elsewhere fills it.
    pub(crate) async fn unpack(
        &self,
        id: SubvolumeId,
        archive: impl AsyncRead + Send,
        other: Otherwise,
    ) -> Result<Unpacked> {
        let root = self.with_pool(move |pool| pool.begin_template(id.0, None, MAX_TEMPLATE.0)).await?;
        let job = Unpack { root, files: common_files(), other };
        self.unless_refused(tree::unpack(Input::Stream(Box::pin(archive)), &job)).await
    }

    /// Makes it durable and read-only, and returns its size.
    pub(crate) async fn seal(&self, filled: &Scratch) -> Result<Size> {
        let id = filled.id.0;
        let size = Size(self.with_pool(move |pool| pool.seal_template(id)).await?);
        require(size <= MAX_TEMPLATE, || format!("a template has at most {MAX_TEMPLATE}, and not {size}"))
            .map(|()| size)
    }

    pub(super) async fn keep_tree(&self, key: &Key, filled: Scratch) -> Result<SubvolumeId> {
        self.seal(&filled).await?;
        self.cache(key, filled, String::new()).await
    }

    pub async fn has_build_files(&self, caller: &Caller, hash: &str) -> Result<bool> {
        self.require_builder(&caller.team)?;
        Ok(self.cached(&files_key(&caller.team, hash)).await?.is_some())
    }

    /// Keeps a tar for the steps that name `hash`, which means nothing to the server.
    pub async fn put_build_files(
        self: &Arc<Self>,
        team: &TeamId,
        hash: &str,
        archive: impl AsyncRead + Send + 'static,
    ) -> Result<()> {
        self.require_builder(team)?;
        self.require_room().await?;
        let (engine, key) = (self.clone(), files_key(team, hash));
        self.finish(async move {
            let scratch = engine.reserve().await?;
            engine.unpack(scratch.id, archive, Otherwise::Keep).await?;
            engine.keep_tree(&key, scratch).await.map(drop)
        })
        .await
    }

    /// For a URL that lets whoever has it upload those files, until `expiry`.
    pub fn build_files_token(&self, caller: &crate::Caller, hash: &str, expiry: i64) -> Option<String> {
        self.issue(caller, &json!(["build files", hash, expiry]).to_string())
    }

    pub fn holder_of_build_files_token(&self, token: &str, hash: &str, expiry: i64) -> Option<crate::Caller> {
        let holder = self.redeem(token, &json!(["build files", hash, expiry]).to_string());
        holder.filter(|_| expiry >= jiff::Timestamp::now().as_second())
    }
}
