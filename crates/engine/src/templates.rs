//! Templates: the read-only root filesystems that sandboxes start from.

use std::path::PathBuf;
use std::sync::Arc;

use hibernal_catalog::Change;
use hibernal_runtime::container::{HOSTNAME, Otherwise, Unpack, Unpacked, unpack};
use jiff::Timestamp;
use tokio::io::AsyncRead;

use crate::model::{Size, SubvolumeId, TeamId, Template};
use crate::subvolumes::Scratch;
use crate::{Caller, Engine, Error, ErrorKind, Result, admission, store};

pub const BASE_TEMPLATE: &str = "base";
const MAX_TEMPLATE: Size = Size::gib(64);

/// These are the same in every sandbox, so they are ordinary files of the template that a sandbox may edit.
fn network_files() -> Vec<(PathBuf, String)> {
    vec![
        ("/etc/hostname".into(), format!("{HOSTNAME}\n")),
        (
            "/etc/hosts".into(),
            format!("127.0.0.1 localhost\n127.0.1.1 {HOSTNAME}\n::1 localhost ip6-localhost\n"),
        ),
        ("/etc/resolv.conf".into(), format!("nameserver {}\n", hibernal_net::GATEWAY)),
    ]
}

impl Engine {
    pub async fn templates(&self, caller: &Caller) -> Result<Vec<Template>> {
        Ok(self.catalog.templates(&caller.team).await?)
    }

    pub async fn template(&self, caller: &Caller, name: &str) -> Result<Template> {
        self.catalog.template(&caller.team, name).await?.ok_or_else(|| {
            let advice = match name {
                BASE_TEMPLATE => "build it with \"hibernal template build base\"",
                _ => "\"hibernal template ls\" lists those that exist",
            };
            Error::new(ErrorKind::NotFound, format!("template {name:?} was not found; {advice}"))
        })
    }

    /// Makes a template from a tar of a root directory. Sandboxes of one that it replaces keep the old one.
    pub async fn import_template(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        archive: impl AsyncRead + Unpin + Send + 'static,
    ) -> Result<Template> {
        admission::check_name(name)?;
        if self.catalog.snapshot(&caller.team, name).await?.is_some() {
            return Err(Error::new(
                ErrorKind::AlreadyExists,
                format!("a snapshot is called {name:?} already"),
            ));
        }
        self.require_room().await?;
        let (engine, team, name) = (self.clone(), caller.team.clone(), name.to_owned());
        self.finish(async move {
            let scratch = engine.reserve().await?;
            engine.unpack(scratch.id, archive, Otherwise::TakeAsRoot).await?;
            let template = engine.keep_template(scratch, team, name, Change::AddTemplate).await?;
            engine.janitor.look_for_unused_templates();
            engine.prime_spares().await?;
            Ok(template)
        })
        .await
    }

    /// Makes the subvolume `id` for an archive of a root directory. False if the archive went elsewhere.
    pub(crate) async fn unpack(
        &self,
        id: SubvolumeId,
        archive: impl AsyncRead + Unpin,
        other: Otherwise,
    ) -> Result<bool> {
        let root = self.with_pool(move |pool| pool.begin_template(id.0, MAX_TEMPLATE.0)).await?;
        let job = Unpack { root, files: network_files(), other };
        match self.stopping.run_until_cancelled(unpack(archive, &job)).await.transpose()? {
            Some(Unpacked::Refused(reason)) => self.require_room().await.and(Err(Error::invalid(reason))),
            Some(unpacked) => Ok(matches!(unpacked, Unpacked::Root)),
            None => Err(Error::new(ErrorKind::Unavailable, "the server is shutting down; try again")),
        }
    }

    pub(crate) async fn keep_template(
        &self,
        filled: Scratch,
        team: TeamId,
        name: String,
        add: fn(Template) -> Change,
    ) -> Result<Template> {
        let id = filled.id;
        let size = Size(self.with_pool(move |pool| pool.seal_template(id.0)).await?);
        let template = Template { id, team, name, size, created_at: Timestamp::now() };
        let changes = vec![add(template.clone()), Change::UnmarkDisposable(self.node.clone(), id)];
        self.commit_about([store::of_team(&template.team)], changes).await?;
        filled.keep();
        Ok(template)
    }

    /// The name is free at once, and the files go with the last sandbox that uses them.
    pub async fn remove_template(&self, caller: &Caller, name: &str) -> Result<()> {
        let Template { team, name, .. } = self.template(caller, name).await?;
        self.commit_about([store::of_team(&team)], vec![Change::RetireTemplate { team, name }]).await?;
        self.janitor.look_for_unused_templates();
        Ok(())
    }

    /// False if it has to be tried again. Waiting for its turn would hold up every create behind a download.
    pub(crate) async fn collect_templates(&self) -> Result<bool> {
        if self.catalog.unused_templates().await?.is_empty() {
            return Ok(true);
        }
        let Ok(_alone) = self.template_use.try_write() else { return Ok(false) };
        for Template { id, team, .. } in self.catalog.unused_templates().await? {
            self.discard_spares(|shape| shape.template == id).await;
            let changes = vec![Change::DeleteTemplate(id), Change::MarkDisposable(self.node.clone(), id)];
            self.commit_about([store::of_team(&team)], changes).await?;
            self.janitor.dispose(id);
        }
        Ok(true)
    }
}
