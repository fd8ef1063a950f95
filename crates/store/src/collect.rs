//! Collection: thinning history, and deleting the packs that no save needs.
//!
//! A pack that is found unused is only condemned. It goes if it is found unused again after the grace period, by which
//! time any writer that meant to use it has either committed or will check before it does.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use crate::blob::PackId;
use crate::bucket::{Bucket, PARALLEL};
use crate::compact::Moves;
use crate::error::optional;
use crate::{
    Address, Blob, Error, Generation, Progress, Result, Retention, SaveId, Store, Subject, SubjectKind,
};

#[derive(Debug, Default, Clone)]
pub struct Collected {
    pub saves_kept: usize,
    pub saves_thinned: usize,
    pub bytes_in_use: u64,
    /// They go with the first collection after the grace period.
    pub bytes_condemned: u64,
    pub bytes_deleted: u64,
    /// Copied out of packs that were small or mostly unused.
    pub bytes_moved: u64,
    /// What several subjects share counts for one of them, and a template for its team.
    pub bytes_by_subject: HashMap<Subject, u64>,
}

/// Which saves stay.
#[expect(missing_debug_implementations, reason = "it holds a function")]
pub struct Keeping<'a> {
    pub retention: &'a Retention,
    /// Gives the subjects that keep all of theirs for now. It is asked after the saves were listed.
    pub spared: &'a (dyn Fn() -> BoxFuture<'a, Result<HashSet<Subject>>> + Sync),
}

#[derive(Debug, Default)]
pub(crate) struct Condemned {
    /// Each with the time since which it has been found unused.
    pub(crate) packs: BTreeMap<PackId, Timestamp>,
    lists: Vec<String>,
}

impl Condemned {
    pub(crate) async fn load(bucket: &Bucket, team: &str) -> Result<Self> {
        let prefix = format!("{team}/condemned");
        let lists: Vec<_> =
            bucket.list(&prefix).await?.into_iter().map(|(name, _)| format!("{prefix}/{name}")).collect();
        let packs = match lists.iter().max() {
            Some(newest) => bucket.record(newest).await?,
            None => BTreeMap::new(),
        };
        Ok(Self { packs, lists })
    }
}

/// For each pack as references name it, the offsets and lengths of the blobs that are in use.
pub(crate) type Marks = HashMap<PackId, BTreeSet<(u32, u32)>>;

impl Store {
    pub(crate) async fn list_packs(&self, team: &str) -> Result<HashMap<PackId, u64>> {
        let found = self.bucket().list(&format!("{team}/packs")).await?;
        Ok(found.into_iter().filter_map(|(name, size)| Some((name.parse().ok()?, size))).collect())
    }

    /// `progress` counts saves. Only one collection may run at a time.
    pub async fn collect(
        &self,
        generation: Generation,
        keeping: &Keeping<'_>,
        progress: &Progress,
    ) -> Result<Collected> {
        let (mut report, mut outcome) = (Collected::default(), Ok(()));
        self.check_fence(generation).await?;
        for team in self.teams().await? {
            match self.collect_team(&team, generation, keeping, progress, &mut report).await {
                // One team's damage is no danger to another's saves.
                Err(damage @ Error::Damaged(_)) => outcome = outcome.and(Err(damage)),
                result => result?,
            }
        }
        outcome.map(|()| report)
    }

    async fn collect_team(
        &self,
        team: &str,
        generation: Generation,
        keeping: &Keeping<'_>,
        progress: &Progress,
        report: &mut Collected,
    ) -> Result<()> {
        let (bucket, began, known) = (self.bucket(), Timestamp::now(), self.packs(team));
        // In this order, a pack that is listed is pinned, or else its commit is listed too.
        let (sizes, mut spared) = (self.list_packs(team).await?, known.pinned());
        let (kept, thinned) = self.sort_saves(team, keeping, began).await?;
        let (before, mut moves) = tokio::try_join!(Condemned::load(bucket, team), Moves::load(bucket, team))?;
        let marks = self.mark(team, &kept, progress, &mut report.bytes_by_subject).await?;
        for pack in moves.packs_of(&marks).into_iter().filter(|pack| !sizes.contains_key(pack)) {
            // The saves that are about to be thinned may be the last good ones.
            bucket.size(&pack.object(team)).await?.ok_or_else(|| Error::missing(pack.object(team)))?;
        }

        self.check_fence(generation).await?;
        (report.saves_kept, report.saves_thinned) =
            (report.saves_kept + kept.len(), report.saves_thinned + thinned.len());
        bucket.delete(thinned).await?;
        report.bytes_moved += self.compact(team, &marks, &sizes, &mut moves).await?;

        let used = moves.packs_of(&marks);
        spared.extend(known.pinned());
        let unused = sizes.keys().filter(|pack| !used.contains(pack) && !spared.contains(pack));
        let (due, waiting): (BTreeMap<_, _>, BTreeMap<_, _>) = unused
            .map(|pack| (*pack, before.packs.get(pack).copied().unwrap_or_else(Timestamp::now)))
            .partition(|(_, since)| *since + self.0.grace <= began);
        self.check_fence(generation).await?;
        bucket.delete(due.keys().filter_map(|pack| moves.record_of(team, *pack)).collect()).await?;
        bucket.delete(due.keys().map(|pack| pack.object(team)).collect()).await?;
        if waiting != before.packs || before.lists.len() > 1 {
            if !waiting.is_empty() {
                bucket.create_record(&format!("{team}/condemned/{}", PackId::new(false)), &waiting).await?;
            }
            bucket.delete(before.lists).await?;
        }

        known.forget_before(began - self.0.grace);
        known.withdraw(due.keys().chain(waiting.keys()));
        known.vouch(used.iter().copied(), began);
        let total =
            |packs: &mut dyn Iterator<Item = &PackId>| packs.filter_map(|pack| sizes.get(pack)).sum::<u64>();
        report.bytes_in_use += total(&mut used.iter());
        report.bytes_condemned += total(&mut waiting.keys());
        report.bytes_deleted += total(&mut due.keys());
        Ok(())
    }

    /// The saves that stay, and the names of the commits that go.
    async fn sort_saves(
        &self,
        team: &str,
        keeping: &Keeping<'_>,
        now: Timestamp,
    ) -> Result<(Vec<Address>, Vec<String>)> {
        let (cut, mut kept, mut thinned) = (self.cut().await?, Vec::new(), Vec::new());
        let (commits, doubtful) = (self.commits_in(team).await?, self.packs(team).doubtful.lock().clone());
        let spared = (keeping.spared)().await?;
        for (subject, saves) in commits {
            let rules = match subject.kind {
                SubjectKind::Sandbox | SubjectKind::Volume => keeping.retention,
                SubjectKind::Team | SubjectKind::Snapshot => &Retention::NEWEST_ONLY,
            };
            let history = cut.history(&subject, saves.clone());
            let is_certain = |save: &SaveId| doubtful.get(&subject).is_none_or(|first| save < first);
            let (certain, rest) = history.split_at(history.partition_point(is_certain));
            let staying = if spared.contains(&subject) {
                saves.clone()
            } else {
                [&rules.thin(certain, now), rest].concat()
            };
            thinned.extend(
                saves
                    .iter()
                    .filter(|save| staying.binary_search(save).is_err())
                    .map(|save| format!("{subject}/{save}")),
            );
            kept.extend(staying.into_iter().map(|save| Address { subject: subject.clone(), save }));
        }
        Ok((kept, thinned))
    }

    /// Any root that cannot be read stops it, since nothing then tells what that save needs.
    async fn mark(
        &self,
        team: &str,
        roots: &[Address],
        progress: &Progress,
        bytes: &mut HashMap<Subject, u64>,
    ) -> Result<Marks> {
        let (reader, known) = (self.reader(team), self.packs(team));
        // A file may hold the very bytes of a node, so being marked does not mean having been entered.
        let (marks, entered) =
            (parking_lot::Mutex::new(Marks::new()), parking_lot::Mutex::new(HashSet::new()));
        let walk = async |address: &Address| {
            let own = AtomicU64::new(0);
            let mark = |blob: &Blob| {
                let is_new = marks.lock().entry(blob.pack).or_default().insert((blob.offset, blob.length));
                own.fetch_add(u64::from(blob.length) * u64::from(is_new), Ordering::Relaxed);
                is_new
            };
            // One that has gone since the listing was purged.
            let commit = optional(self.commit_at(address).await)?.unwrap_or_default();
            commit.blobs.values().filter(|blob| mark(blob)).for_each(|blob| known.remember(*blob));
            for tree in commit.trees.values() {
                let enter = |node: &Blob| entered.lock().insert(node.place()).then(|| mark(node)).is_some();
                let mut leaves = reader.leaves(tree, enter).await?;
                while let Some(leaf) = leaves.try_next().await? {
                    let blobs = leaf.entries.iter().filter_map(|(_, value)| value.blob());
                    blobs.filter(&mark).for_each(|blob| known.remember(blob));
                }
            }
            progress.advance(1);
            Ok::<_, Error>((address.subject.clone(), own.into_inner()))
        };
        progress.expect(roots.len() as u64);
        let (teams, others) =
            roots.iter().partition::<Vec<_>, _>(|root| root.subject.kind == SubjectKind::Team);
        for roots in [teams, others] {
            let walks: Vec<_> = roots.into_iter().map(&walk).collect();
            let mut walks = stream::iter(walks).buffer_unordered(PARALLEL / 2);
            while let Some((subject, own)) = walks.try_next().await? {
                *bytes.entry(subject).or_default() += own;
            }
        }
        Ok(marks.into_inner())
    }
}
