//! Moving the blobs that are still in use out of packs that are small or mostly unused.
//!
//! References are never rewritten. Beside each new pack is a record of where its blobs used to be, which a reader
//! consults when it finds a pack missing.

use std::collections::{BTreeMap, HashMap, HashSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use crate::blob::{PACK_MAGIC, PACK_SIZE, PackId, Place};
use crate::bucket::{Bucket, PARALLEL};
use crate::collect::Marks;
use crate::error::optional;
use crate::{Error, Result, Store};

const SMALL_PACK: u64 = 1 << 20;
/// Compacting has to free some bytes, or else this many packs.
const WORTHWHILE_COUNT: usize = 16;

/// For each pack as references name it, offsets in that one and in the new one.
type Record = BTreeMap<PackId, Vec<(u32, u32)>>;

#[derive(Debug, Default)]
pub(crate) struct Moves {
    places: HashMap<Place, Place>,
    destinations: HashSet<PackId>,
}

fn record_name(team: &str, pack: PackId) -> String {
    format!("{team}/moves/{pack}")
}

impl Moves {
    pub(crate) async fn load(bucket: &Bucket, team: &str) -> Result<Self> {
        let listed = bucket.list(&format!("{team}/moves")).await?;
        let mut packs: Vec<PackId> = listed.iter().filter_map(|(name, _)| name.parse().ok()).collect();
        // The latest move of a blob holds.
        packs.sort_unstable();
        let read = |pack| async move {
            Ok::<_, Error>((pack, optional(bucket.record(&record_name(team, pack)).await)?))
        };
        let (mut records, mut moves) = (stream::iter(packs).map(read).buffered(PARALLEL), Self::default());
        while let Some((pack, record)) = records.try_next().await? {
            moves.add(pack, record.unwrap_or_default());
        }
        Ok(moves)
    }

    fn add(&mut self, to: PackId, record: Record) {
        self.destinations.insert(to);
        for (from, offsets) in record {
            self.places.extend(offsets.into_iter().map(|(old, new)| ((from, old), (to, new))));
        }
    }

    pub(crate) fn resolve(&self, place: Place) -> Place {
        self.places.get(&place).copied().unwrap_or(place)
    }

    pub(crate) fn record_of(&self, team: &str, pack: PackId) -> Option<String> {
        self.destinations.contains(&pack).then(|| record_name(team, pack))
    }

    /// Each marked blob: its place by reference, its place in fact, and its length.
    fn follow<'a>(&'a self, marks: &'a Marks) -> impl Iterator<Item = (Place, Place, u32)> + 'a {
        marks.iter().flat_map(move |(pack, blobs)| {
            blobs
                .iter()
                .map(move |&(offset, length)| ((*pack, offset), self.resolve((*pack, offset)), length))
        })
    }

    /// The packs in which the marked blobs are.
    pub(crate) fn packs_of(&self, marks: &Marks) -> HashSet<PackId> {
        self.follow(marks).map(|(_, (pack, _), _)| pack).collect()
    }
}

impl Store {
    /// Returns how many bytes it has moved. The old packs are then unused.
    pub(crate) async fn compact(
        &self,
        team: &str,
        marks: &Marks,
        sizes: &HashMap<PackId, u64>,
        moves: &mut Moves,
    ) -> Result<u64> {
        let mut sparse = BTreeMap::<_, u64>::new();
        moves
            .follow(marks)
            .for_each(|(_, (pack, _), length)| *sparse.entry(pack).or_default() += u64::from(length));
        // Most of a young pack's blobs die by themselves.
        let settled = Timestamp::now() - self.0.grace;
        sparse.retain(|pack, used| {
            pack.made_at() < settled
                && sizes.get(pack).is_some_and(|size| *size < SMALL_PACK || *used < size / 2)
        });
        let is_full = |(pack, used): (&PackId, &u64)| used + PACK_MAGIC.len() as u64 >= sizes[pack];
        if sparse.len() < WORTHWHILE_COUNT && sparse.iter().all(is_full) {
            return Ok(0);
        }
        let mut wanted = BTreeMap::<_, Vec<_>>::new();
        for (named, (pack, offset), length) in
            moves.follow(marks).filter(|(_, (pack, _), _)| sparse.contains_key(pack))
        {
            wanted.entry(pack).or_default().push((offset as usize, length as usize, named));
        }

        let fetch = |(pack, blobs): (PackId, _)| async move {
            Ok::<_, Error>((pack, blobs, self.bucket().get(&pack.object(team)).await?))
        };
        let mut old = stream::iter(wanted).map(fetch).buffered(4);
        let (mut data, mut record) = (PACK_MAGIC.to_vec(), Record::new());
        while let Some((pack, mut blobs, bytes)) = old.try_next().await? {
            blobs.sort_unstable();
            for (offset, length, (named, at)) in blobs {
                record.entry(named).or_default().push((at, data.len() as u32));
                let cut = || Error::corrupt(pack.object(team), "it is cut short");
                data.extend(bytes.get(offset..offset + length).ok_or_else(cut)?);
            }
            if data.len() >= PACK_SIZE {
                self.write_moved(
                    team,
                    std::mem::replace(&mut data, PACK_MAGIC.into()),
                    std::mem::take(&mut record),
                    moves,
                )
                .await?;
            }
        }
        if !record.is_empty() {
            self.write_moved(team, data, record, moves).await?;
        }
        Ok(sparse.values().sum())
    }

    async fn write_moved(&self, team: &str, data: Vec<u8>, record: Record, moves: &mut Moves) -> Result<()> {
        let (bucket, pack, hash) = (self.bucket(), PackId::new(false), blake3::hash(&data));
        let name = pack.object(team);
        bucket.create(&name, data).await?;
        if blake3::hash(&bucket.get(&name).await?) != hash {
            return Err(Error::corrupt(name, "it does not read back as it was written"));
        }
        bucket.create_record(&record_name(team, pack), &record).await?;
        // This server may have stood still meanwhile, while its successor collected the pack.
        if bucket.size(&name).await?.is_none() {
            return bucket.delete(vec![record_name(team, pack)]).await.and(Err(Error::missing(name)));
        }
        moves.add(pack, record);
        Ok(())
    }
}
