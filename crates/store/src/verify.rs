//! Reading saves back from the store, and checking every blob against its hash.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::OnceCell;

use crate::blob::Place;
use crate::window::blocking;
use crate::{Blob, Commit, Progress, Reader, Result, Store, Tree};

const BATCH_BYTES: u64 = 4 << 20;
const BATCHES: usize = 8;

/// It reads what several saves share only once.
#[derive(Debug)]
pub struct Checker {
    reader: Reader,
    has_moves: OnceCell<()>,
    /// For a node, all that is below it is intact too.
    intact: HashSet<Place>,
    progress: Arc<Progress>,
}

impl Store {
    /// `progress` counts the bytes that were read.
    pub fn checker(&self, team: &str, progress: Arc<Progress>) -> Checker {
        Checker {
            reader: self.reader(team).without_cache(),
            has_moves: OnceCell::new(),
            intact: HashSet::new(),
            progress,
        }
    }
}

impl Checker {
    /// Fails with the first damage that it meets.
    pub async fn check(&mut self, commit: &Commit) -> Result<()> {
        self.has_moves.get_or_try_init(|| self.reader.load_moves()).await?;
        let blobs = commit.blobs.values().filter(|blob| !self.intact.contains(&blob.place()));
        let places = read(self.reader.clone(), blobs.copied().collect(), self.progress.clone()).await?;
        self.intact.extend(places);
        for tree in commit.trees.values() {
            self.check_tree(tree).await?;
        }
        Ok(())
    }

    async fn check_tree(&mut self, tree: &Tree) -> Result<()> {
        let (mut entered, mut reads) = (Vec::new(), FuturesUnordered::new());
        let enter = |node: &Blob| {
            (!self.intact.contains(&node.place())).then(|| entered.push(node.place())).is_some()
        };
        let leaves = self.reader.leaves(tree, enter).await?;
        let mut leaves = leaves.map_ok(|leaf| leaf.entries.into_iter().filter_map(|(_, value)| value.blob()));
        let (mut batch, mut bytes, mut checked) = (Vec::new(), 0, Vec::new());
        let outcome = async {
            while let Some(blobs) = leaves.try_next().await? {
                for blob in blobs.filter(|blob| !self.intact.contains(&blob.place())) {
                    batch.push(blob);
                    bytes += u64::from(blob.size).max(8 << 10);
                    if bytes >= BATCH_BYTES {
                        bytes = 0;
                        reads.push(read(
                            self.reader.clone(),
                            std::mem::take(&mut batch),
                            self.progress.clone(),
                        ));
                    }
                    if reads.len() >= BATCHES {
                        checked.extend(reads.next().await.transpose()?.into_iter().flatten());
                    }
                }
            }
            reads.push(read(self.reader.clone(), batch, self.progress.clone()));
            while let Some(places) = reads.try_next().await? {
                checked.extend(places);
            }
            Ok(())
        };
        let outcome: Result<()> = outcome.await;
        drop(leaves);
        self.intact.extend(checked);
        outcome.map(|()| self.intact.extend(entered))
    }
}

async fn read(reader: Reader, blobs: Vec<Blob>, progress: Arc<Progress>) -> Result<Vec<Place>> {
    let fetched = reader.fetch(&blobs).await?;
    blocking(move || fetched.iter().try_for_each(|part| reader.unpack(part).map(drop))).await?;
    progress.advance(blobs.iter().map(|blob| u64::from(blob.size)).sum());
    Ok(blobs.iter().map(Blob::place).collect())
}
