//! Subvolumes that no record owns yet. Each is marked disposable before it exists, so a crash leaks none.

use std::path::PathBuf;
use std::sync::Arc;

use hibernal_catalog::{Change, Survives};
use hibernal_disk::Kind;
use hibernal_runtime::Image;

use crate::janitor::Janitor;
use crate::model::{Isolation, MemoryImage, Resources, Size, SubvolumeId};
use crate::{Engine, Result};

/// Ids are marked this many at a time, since each marking waits for the disk.
const BATCH: usize = 8;

/// It is deleted when dropped, unless a committed record has taken it.
#[derive(Debug)]
pub(crate) struct Scratch {
    pub(crate) id: SubvolumeId,
    janitor: Option<Arc<Janitor>>,
}

impl Scratch {
    pub(crate) fn keep(mut self) -> SubvolumeId {
        self.janitor = None;
        self.id
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.janitor.iter().for_each(|janitor| janitor.dispose(self.id));
    }
}

impl Engine {
    pub(crate) async fn reserve(&self) -> Result<Scratch> {
        let mut stock = self.reserved.lock().await;
        let id = match stock.pop() {
            Some(id) => id,
            None => {
                let (id, more) = (SubvolumeId::random(), [(); BATCH - 1].map(|()| SubvolumeId::random()));
                let mark = |id| Change::MarkDisposable(self.node.clone(), id);
                self.catalog.commit(more.into_iter().chain([id]).map(mark).collect()).await?;
                stock.extend(more);
                id
            }
        };
        Ok(self.own(id))
    }

    /// For one that is marked disposable, and that nothing uses any more.
    pub(crate) fn own(&self, id: SubvolumeId) -> Scratch {
        Scratch { id, janitor: Some(self.janitor.clone()) }
    }

    /// False for one that is only in the store.
    pub(crate) async fn holds(&self, id: SubvolumeId) -> Result<bool> {
        self.with_pool(move |pool| pool.holds(id.0)).await
    }

    pub(crate) async fn copy(&self, source: SubvolumeId, kind: Kind) -> Result<Scratch> {
        let copy = self.reserve().await?;
        crate::crash::point("copy.reserved");
        let id = copy.id;
        // Read first, since only a save from before the copy is a base for it.
        let base = self.stored(source).await?;
        let source_kind =
            self.with_pool(move |pool| pool.copy(source.0, id.0, kind).and(pool.kind(source.0))).await?;
        if let Some(base) = base.filter(|_| source_kind != Kind::Template) {
            self.catalog.commit_to(Survives::ServerCrash, vec![base.put(id)?]).await?;
        }
        crate::crash::point("copy.made");
        Ok(copy)
    }

    /// Returns the directory to dump into. What a jail writes there is bounded, as it may be hostile.
    pub(crate) async fn begin_image(
        &self,
        id: SubvolumeId,
        isolation: Isolation,
        size: Resources,
    ) -> Result<PathBuf> {
        let most =
            if isolation == Isolation::Container { u64::MAX } else { 2 * size.memory.0 + Size::mib(256).0 };
        self.with_pool(move |pool| pool.begin_image(id.0, most)).await
    }

    /// A copy keeps its files' times, and so the fingerprint.
    pub(crate) async fn copy_image(&self, image: &MemoryImage) -> Result<(Scratch, MemoryImage)> {
        let copy = self.copy(image.id, Kind::Image).await?;
        let image = MemoryImage { id: copy.id, is_copy: true, ..image.clone() };
        Ok((copy, image))
    }

    /// Fails for an image that cannot be trusted to fit its disk.
    pub(crate) async fn open_image(&self, image: &MemoryImage) -> Result<Image> {
        if image.opened {
            return Err(anyhow::anyhow!("the processes were lost just as the sandbox was waking").into());
        }
        let MemoryImage { id, fingerprint, .. } = image.clone();
        let directory = self.with_pool(move |pool| pool.open_image(id.0, &fingerprint)).await?;
        Ok(Image { directory, frozen: image.must_disown() })
    }
}
