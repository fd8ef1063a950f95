//! Templates: the read-only root filesystems that sandboxes start from.

use std::path::PathBuf;
use std::sync::Arc;

use hibernal_catalog::Change;
use hibernal_runtime::container::{HOSTNAME, Unpacked, unpack_root};
use jiff::Timestamp;
use tokio::io::AsyncRead;

use crate::model::{Size, SubvolumeId, Template};
use crate::{Caller, Engine, Error, ErrorKind, Result, admission};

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
            let size = engine.fill(scratch.id, archive).await?;
            let template = Template { id: scratch.id, team, name, size, created_at: Timestamp::now() };
            let keep = Change::UnmarkDisposable(engine.node.clone(), scratch.id);
            engine.catalog.commit(vec![Change::AddTemplate(template.clone()), keep]).await?;
            scratch.keep();
            engine.janitor.look_for_unused_templates();
            engine.prime_spares().await?;
            Ok(template)
        })
        .await
    }

    async fn fill(&self, id: SubvolumeId, archive: impl AsyncRead + Unpin) -> Result<Size> {
        let root = self.with_pool(move |pool| pool.begin_template(id.0, MAX_TEMPLATE.0)).await?;
        let unpacked = self.stopping.run_until_cancelled(unpack_root(archive, root, network_files())).await;
        match unpacked.transpose()? {
            Some(Unpacked::Done) => self.with_pool(move |pool| pool.seal_template(id.0)).await.map(Size),
            Some(Unpacked::Refused(reason)) => self.require_room().await.and(Err(Error::invalid(reason))),
            None => Err(Error::new(ErrorKind::Unavailable, "the server is shutting down; try again")),
        }
    }

    /// The name is free at once, and the files go with the last sandbox that uses them.
    pub async fn remove_template(&self, caller: &Caller, name: &str) -> Result<()> {
        let Template { team, name, .. } = self.template(caller, name).await?;
        self.catalog.commit(vec![Change::RetireTemplate { team, name }]).await?;
        self.janitor.look_for_unused_templates();
        Ok(())
    }

    pub(crate) async fn collect_templates(&self) -> Result<()> {
        if self.catalog.unused_templates().await?.is_empty() {
            return Ok(());
        }
        let _alone = self.template_use.write().await;
        for Template { id, .. } in self.catalog.unused_templates().await? {
            self.discard_spares(|shape| shape.template == id).await;
            self.catalog
                .commit(vec![Change::DeleteTemplate(id), Change::MarkDisposable(self.node.clone(), id)])
                .await?;
            self.janitor.dispose(id);
        }
        Ok(())
    }
}
