//! Writing one save: its new blobs in packs, then its commit, and last a look for a newer owner.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use object_store::PutPayloadMut;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use crate::blob::{Compressor, Hash, PACK_MAGIC, PACK_SIZE, PackId, Packed};
use crate::collect::Condemned;
use crate::packs::{Packs, Pins};
use crate::tree::{Node, Nodes};
use crate::window::{Window, unless, wait};
use crate::{Address, Blob, Commit, Error, Reader, Result, Store};

/// A pack is gathered in blocks of about this size. Whole packs would leave holes in the heap which the next could not use,
/// once anything small had been put there.
const BLOCK: usize = 256 << 10;

fn new_pack(is_sealed: bool) -> (PackId, PutPayloadMut) {
    let mut data = PutPayloadMut::new().with_block_size(BLOCK);
    data.extend_from_slice(PACK_MAGIC);
    (PackId::new(is_sealed), data)
}

/// Finds blobs that are in the store already.
#[derive(Debug, Clone)]
pub(crate) struct Dedup {
    store: Store,
    packs: Arc<Packs>,
    pins: Arc<Pins>,
}

impl Dedup {
    pub(crate) fn find(&self, hash: &Hash) -> Option<Blob> {
        self.packs.reuse(hash, self.store.0.grace * 3 / 4, &self.pins)
    }
}

#[derive(Debug)]
pub struct Writer {
    pub(crate) store: Store,
    pub(crate) dedup: Dedup,
    pub(crate) cancelled: CancellationToken,
    /// A commit that was given up could still land, after its subject was purged. So only this ends one.
    stopping: CancellationToken,
    team: String,
    reader: Reader,
    pack: (PackId, PutPayloadMut),
    /// The blobs in `pack`.
    packed: HashMap<Hash, Blob>,
    uploads: Window<()>,
    /// Other commits whose trees this save builds on, each with when it was seen.
    borrowed: Vec<(Address, Timestamp)>,
}

impl Store {
    pub fn writer(&self, team: &str, stopping: &CancellationToken) -> Writer {
        let (packs, cancelled) = (self.packs(team), stopping.child_token());
        Writer {
            store: self.clone(),
            dedup: Dedup { store: self.clone(), pins: packs.new_pins(), packs },
            uploads: Window::new(&self.0.uploads, &cancelled),
            cancelled,
            stopping: stopping.clone(),
            team: team.into(),
            reader: self.reader(team),
            pack: new_pack(self.bucket().sealing().is_on),
            packed: HashMap::new(),
            borrowed: Vec::new(),
        }
    }

    /// After damage was found, so that no new save takes a blob from a bad pack.
    pub fn distrust_packs(&self, team: &str) {
        self.packs(team).distrust();
    }
}

impl Writer {
    pub fn cancellation(&self) -> CancellationToken {
        self.cancelled.clone()
    }

    /// Whether this save may refer to what that commit does. A subject's own newest commit needs no asking.
    pub async fn borrow(&mut self, address: &Address) -> Result<bool> {
        let now = Timestamp::now();
        let is_known = self.borrowed.iter().any(|(known, _)| known == address);
        let exists = is_known || unless(&self.cancelled, self.store.has(address)).await?;
        self.borrowed.extend((exists && !is_known).then(|| (address.clone(), now)));
        Ok(exists)
    }

    pub fn add_blob(&mut self, data: &[u8]) -> Result<Blob> {
        let hash = Hash::of(data);
        block_in_place(|| {
            self.dedup.find(&hash).map_or_else(|| self.add(Compressor::new()?.pack(hash, data)?), Ok)
        })
    }

    /// Blocks.
    pub(crate) fn add(&mut self, Packed { hash, size, mut stored }: Packed) -> Result<Blob> {
        if let Some(blob) = self.packed.get(&hash) {
            return Ok(*blob);
        }
        let (pack, data) = &mut self.pack;
        let blob = Blob {
            hash,
            pack: *pack,
            offset: data.content_length() as u32,
            length: stored.len() as u32,
            size,
        };
        if pack.is_sealed() {
            self.store.bucket().sealing().apply(blob.place(), &mut stored);
        }
        data.extend_from_slice(&stored);
        self.packed.insert(hash, blob);
        if data.content_length() >= PACK_SIZE {
            self.upload()?;
        }
        Ok(blob)
    }

    fn upload(&mut self) -> Result<()> {
        let next = new_pack(self.pack.0.is_sealed());
        let (id, data) = std::mem::replace(&mut self.pack, next);
        let (blobs, now) = (std::mem::take(&mut self.packed), Timestamp::now());
        let (Dedup { store, packs, pins }, name, closing) =
            (self.dedup.clone(), id.object(&self.team), self.uploads.closing());
        pins.lock().insert(id, now);
        let upload = async move {
            unless(&closing, store.bucket().create(&name, data)).await?;
            packs.vouch([id], now);
            blobs.into_values().for_each(|blob| packs.remember(blob));
            Ok(())
        };
        self.uploads.push(upload).map(drop)
    }

    /// Once this has returned, the save is history for every later owner.
    pub async fn commit(&mut self, address: &Address, commit: &Commit) -> Result<()> {
        block_in_place(|| {
            if !self.packed.is_empty() {
                self.upload()?;
            }
            while self.uploads.pop()?.is_some() {}
            Ok::<_, Error>(())
        })?;
        let (bucket, name) = (self.store.bucket(), address.to_string());
        let doubtful = &self.dedup.packs.doubtful;
        let publish = async {
            self.confirm().await?;
            doubtful.lock().entry(address.subject.clone()).or_insert(address.save);
            bucket.create_record(&name, commit).await?;
            self.store.check_fence(address.save.generation).await?;
            // This process may have stood still for any time before the write.
            match self.confirm().await {
                Err(error) => bucket.delete(vec![name.clone()]).await.and(Err(error)),
                Ok(()) => Ok(()),
            }
        };
        unless(&self.stopping, publish).await.map(|()| _ = doubtful.lock().remove(&address.subject))
    }

    /// Makes sure that no collector has taken, or is about to take, what the save refers to. That needs no request
    /// unless the save has taken most of the grace period.
    async fn confirm(&self) -> Result<()> {
        let (bucket, now) = (self.store.bucket(), Timestamp::now());
        let is_stale = |at: &Timestamp| *at + self.store.0.grace * 7 / 8 < now;
        let mut holds = true;
        for (address, _) in self.borrowed.iter().filter(|(_, at)| is_stale(at)) {
            holds &= self.store.has(address).await?;
        }
        let pins = self.dedup.pins.lock().clone();
        let stale: Vec<_> = pins.into_iter().filter(|(_, at)| is_stale(at)).map(|(pack, _)| pack).collect();
        if !stale.is_empty() {
            // In this order, since a collector deletes a pack before it strikes it from the list.
            let condemned = Condemned::load(bucket, &self.team).await?;
            let present = self.store.list_packs(&self.team).await?;
            holds &=
                stale.iter().all(|pack| !condemned.packs.contains_key(pack) && present.contains_key(pack));
            self.dedup.pins.lock().extend(stale.into_iter().filter(|_| holds).map(|pack| (pack, now)));
        }
        if !holds {
            self.dedup.packs.forget_before(Timestamp::MAX);
            return Err(Error::Unavailable("a save took so long that part of it was collected".into()));
        }
        Ok(())
    }
}

impl Nodes for Writer {
    fn load(&mut self, blob: &Blob) -> Result<Arc<Node>> {
        wait(&self.cancelled, self.reader.node(*blob)).map(Arc::new)
    }

    fn store(&mut self, node: &Node) -> Result<Blob> {
        let data = postcard::to_stdvec(node).map_err(anyhow::Error::from)?;
        let packed = Compressor::new()?.pack(Hash::of(&data), &data)?;
        self.store.0.nodes.insert(packed.hash, &packed.stored);
        self.add(packed)
    }
}
