//! Reading a team's blobs and trees. Nothing is returned that does not have its hash.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use quick_cache::Weighter;

use crate::blob::{Hash, PackId, Place};
use crate::bucket::PARALLEL;
use crate::compact::Moves;
use crate::tree::{Key, Node};
use crate::{Blob, Error, Result, Store, Tree};

const CACHED_NODE_BYTES: u64 = 64 << 20;
/// Blobs that are at most this far apart are read by one request.
const GAP: u64 = 64 << 10;
const MAX_HEIGHT: u8 = 16;

/// Nodes as they are stored, so that a small save has none to fetch.
#[derive(Debug)]
pub(crate) struct NodeCache(quick_cache::sync::Cache<Hash, Bytes, ByLength>);

#[derive(Debug, Clone)]
struct ByLength;

impl Weighter<Hash, Bytes> for ByLength {
    fn weight(&self, _: &Hash, stored: &Bytes) -> u64 {
        128 + stored.len() as u64
    }
}

impl Default for NodeCache {
    fn default() -> Self {
        Self(quick_cache::sync::Cache::with_weighter(16 << 10, CACHED_NODE_BYTES, ByLength))
    }
}

impl NodeCache {
    pub(crate) fn insert(&self, hash: Hash, stored: &[u8]) {
        self.0.insert(hash, Bytes::copy_from_slice(stored));
    }
}

#[derive(Debug, Clone)]
pub struct Reader {
    pub(crate) store: Store,
    team: Arc<str>,
    /// Loaded when a pack is first found missing.
    moves: Arc<tokio::sync::Mutex<Arc<Moves>>>,
    uses_cache: bool,
}

/// A blob as it came from the store, not yet checked.
pub(crate) struct Fetched {
    blob: Blob,
    from: PackId,
    stored: Bytes,
}

impl Store {
    pub fn reader(&self, team: &str) -> Reader {
        Reader { store: self.clone(), team: team.into(), moves: Arc::default(), uses_cache: true }
    }
}

impl Reader {
    /// For finding out what the store really holds.
    pub fn without_cache(self) -> Self {
        Self { uses_cache: false, ..self }
    }

    pub(crate) fn corrupt(&self, blob: &Blob, how: &str) -> Error {
        Error::corrupt(blob.pack.object(&self.team), how)
    }

    /// From here on, a blob that has been moved is read from its new place, even while the old one exists.
    pub(crate) async fn load_moves(&self) -> Result<()> {
        *self.moves.lock().await = Arc::new(Moves::load(self.store.bucket(), &self.team).await?);
        Ok(())
    }

    /// In the order given.
    pub(crate) async fn fetch(&self, blobs: &[Blob]) -> Result<Vec<Fetched>> {
        if let Some(blob) = blobs.iter().find(|blob| !blob.is_plausible()) {
            return Err(self.corrupt(blob, "a reference to it has an impossible size"));
        }
        let known = self.moves.lock().await.clone();
        match self.fetch_with(blobs, &known).await {
            Err(error) if error.is_missing() => {
                let mut moves = self.moves.lock().await;
                if Arc::ptr_eq(&moves, &known) {
                    *moves = Arc::new(Moves::load(self.store.bucket(), &self.team).await?);
                }
                let fresh = moves.clone();
                drop(moves);
                self.fetch_with(blobs, &fresh).await
            }
            result => result,
        }
    }

    async fn fetch_with(&self, blobs: &[Blob], moves: &Moves) -> Result<Vec<Fetched>> {
        let mut wanted: Vec<(Place, usize)> =
            blobs.iter().map(|blob| moves.resolve(blob.place())).zip(0..).collect();
        wanted.sort_unstable();
        let end = |&((_, offset), index): &(Place, usize)| u64::from(offset) + u64::from(blobs[index].length);
        let runs = wanted.chunk_by(|one, next| one.0.0 == next.0.0 && u64::from(next.0.1) <= end(one) + GAP);
        let read = async |run: &[(Place, usize)]| {
            let (from, start) = (run[0].0.0, u64::from(run[0].0.1));
            let range = start..run.iter().map(end).max().unwrap_or(start);
            let data = self.store.bucket().get_range(&from.object(&self.team), range).await?;
            let part = |item @ &((_, offset), index): &(Place, usize)| {
                let blob = blobs[index];
                let mut stored =
                    data.slice((u64::from(offset) - start) as usize..(end(item) - start) as usize);
                if blob.pack.is_sealed() {
                    let mut plain = stored.to_vec();
                    self.store.bucket().sealing().apply(blob.place(), &mut plain);
                    stored = plain.into();
                }
                (index, Fetched { blob, from, stored })
            };
            Ok::<_, Error>(run.iter().map(part).collect::<Vec<_>>())
        };
        let reads: Vec<_> = runs.map(|run| read(run)).collect();
        let mut parts = stream::iter(reads).buffer_unordered(PARALLEL).try_concat().await?;
        parts.sort_unstable_by_key(|(index, _)| *index);
        Ok(parts.into_iter().map(|(_, fetched)| fetched).collect())
    }

    pub(crate) fn unpack(&self, Fetched { blob, from, stored }: &Fetched) -> Result<Bytes> {
        blob.unpack(stored.clone(), || from.object(&self.team))
    }

    pub async fn blob(&self, blob: Blob) -> Result<Bytes> {
        self.unpack(&self.fetch(&[blob]).await?[0])
    }

    pub(crate) async fn node(&self, blob: Blob) -> Result<Node> {
        let cache = &self.store.0.nodes;
        let cached =
            cache.0.get(&blob.hash).filter(|stored| self.uses_cache && stored.len() == blob.length as usize);
        let data = match cached {
            Some(stored) => self.unpack(&Fetched { blob, from: blob.pack, stored })?,
            None => {
                let fetched = &self.fetch(&[blob]).await?[0];
                self.unpack(fetched).inspect(|_| cache.insert(blob.hash, &fetched.stored))?
            }
        };
        let node = postcard::from_bytes(&data)
            .ok()
            .filter(|node: &Node| node.height < MAX_HEIGHT && node.is_well_formed());
        node.ok_or_else(|| self.corrupt(&blob, "a node of a tree in it is malformed"))
    }

    /// Each comes with the key under which its parent has it.
    fn nodes(
        &self,
        blobs: Vec<(Key, Blob)>,
    ) -> impl Stream<Item = Result<(Key, Blob, Node)>> + Unpin + use<> {
        let reader = self.clone();
        // Tasks of their own, so that they get on while the caller is busy with an earlier one.
        let load = move |(key, blob)| {
            let reader = reader.clone();
            crate::tally::spawn(async move { Ok((key, blob, reader.node(blob).await?)) })
        };
        stream::iter(blobs).map(load).buffered(PARALLEL).map(|done| done.map_err(anyhow::Error::from)?)
    }

    /// The leaves in order, fetched in parallel. A node for which `enter` says no is left out with all below it.
    pub(crate) async fn leaves<F: FnMut(&Blob) -> bool>(
        &self,
        tree: &Tree,
        mut enter: F,
    ) -> Result<impl Stream<Item = Result<Node>> + Unpin + use<F>> {
        let (mut level, mut height) = (Vec::new(), 0);
        if enter(&tree.root) {
            let mut root = self.node(tree.root).await?;
            (level, height) = (vec![(root.entries.swap_remove(0).0, tree.root)], root.height);
        }
        // Without this check a few nodes could stand for a tree of any size.
        let in_order = |height| {
            let (reader, mut last) = (self.clone(), None);
            move |found: Result<(Key, Blob, Node)>| {
                let (first, blob, node) = found?;
                let before = std::mem::replace(&mut last, node.entries.last().map(|(key, _)| key.clone()));
                let fits = (node.height, &node.entries[0].0) == (height, &first)
                    && before.is_none_or(|before| before < first);
                if fits {
                    Ok(node)
                } else {
                    Err(reader.corrupt(&blob, "a node of a tree in it is out of place"))
                }
            }
        };
        for height in (1..=height).rev() {
            let mut branches = self.nodes(std::mem::take(&mut level)).map(in_order(height));
            while let Some(branch) = branches.try_next().await? {
                let children =
                    branch.entries.into_iter().filter_map(|(key, child)| Some((key, child.blob()?)));
                level.extend(children.filter(|(_, child)| enter(child)));
            }
        }
        Ok(self.nodes(level).map(in_order(0)))
    }
}
