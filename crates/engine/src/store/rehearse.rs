//! Restoring all that a store holds and throwing it away, to see that a recovery would work.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::StreamExt;
use hibernal_store::{Store, Subject, SubjectKind, unless};

use super::Head;
use super::recover::given_key;
use super::standing::require_readable;
use super::{OWNERS, Recover, Recovered, RecoveredSandbox, SandboxSave, SnapshotSave, TeamSave, definition};
use crate::{Engine, Error, ErrorKind, Progress, Result};

impl Engine {
    pub(super) async fn rehearse(
        self: &Arc<Self>,
        options: &Recover,
        progress: &Arc<Progress>,
        report: &mut Recovered,
    ) -> Result<()> {
        let (_, marker) = self.owner_of_store().await?;
        let given = given_key(options, &marker)?.map(|key| (key.fingerprint(), key.for_store()));
        let (fingerprint, key) = given.unwrap_or_else(|| (self.keys.fingerprint(), self.keys.for_store()));
        report.has_master_key = marker.master_key == fingerprint;
        require_readable(&marker, &fingerprint)?;
        // One of its own, since this server's may have another key.
        let settings = &self.settings.store;
        let store = Store::open(settings.url.as_deref().unwrap_or_default(), OWNERS, settings.grace, &key)?;
        store.use_key(&key, self.is_encrypted(Some(&marker))?);
        let (mut heads, mut restored) = (self.heads(&store, |_| true).await?, HashSet::new());
        while let Some(head) = heads.next().await {
            match async { self.rehearse_one(&store, head?, &mut restored, progress, report).await }.await {
                Err(error) if error.kind == ErrorKind::Damaged => report.problems.push(error.message),
                result => result?,
            }
        }
        Ok(())
    }

    async fn rehearse_one(
        &self,
        store: &Store,
        head: Head,
        restored: &mut HashSet<hibernal_store::Tree>,
        progress: &Arc<Progress>,
        report: &mut Recovered,
    ) -> Result<()> {
        let Head { address, commit, .. } = &head;
        let reader = store.reader(&address.subject.team).without_cache();
        let about = |error: hibernal_store::Error| {
            let (error, Subject { kind, id, .. }) = (Error::from(error), &address.subject);
            Error { message: format!("{} {id}: {error}", kind.as_str()), ..error }
        };
        for blob in commit.blobs.values() {
            unless(&self.stopping, reader.blob(*blob)).await.map_err(about)?;
        }
        for tree in commit.trees.values() {
            if !restored.contains(tree) {
                self.require_room_for(tree.bytes).await?;
                progress.expect(tree.bytes);
                let scratch = self.reserve().await?;
                let id = scratch.id.0;
                let files = self
                    .with_pool(move |pool| {
                        pool.begin_template(id, None, u64::MAX).and_then(|_| pool.files(id))
                    })
                    .await?;
                reader.restore(tree, files, progress, &self.stopping).map_err(about)?;
                restored.insert(*tree);
            }
        }
        match address.subject.kind {
            SubjectKind::Team => report.templates += definition::<TeamSave>(address, commit)?.tags.len(),
            SubjectKind::Volume => {
                report.volumes += definition::<super::VolumeSave>(address, commit).map(|_| 1)?
            }
            SubjectKind::Snapshot => {
                report.snapshots += definition::<SnapshotSave>(address, commit).map(|_| 1)?
            }
            SubjectKind::Sandbox => {
                let SandboxSave { sandbox, commands, .. } = definition(address, commit)?;
                let save = head.report(&sandbox, commands);
                report.sandboxes.extend(sandbox.state.is_present().then_some(RecoveredSandbox {
                    id: sandbox.id,
                    name: sandbox.name,
                    save,
                }));
            }
        }
        report.problems.extend(head.fallback());
        Ok(())
    }
}
