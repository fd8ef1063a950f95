//! Fencing: who may write to the store, and which commits are history.
//!
//! An owner is assumed to be alive after it has been replaced. It can still write objects, so what it wrote late
//! is simply not history, and it acknowledges nothing without looking for its successor afterwards.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, SaveId, Store, Subject};

/// No team can have this name.
const DIRECTORY: &str = "_generations";
const CUT: &str = ".cut";

/// Counts a store's owners from 1. Each start of a single server is a new one, and a cluster is one.
pub type Generation = u32;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marker {
    pub installation: String,
    pub node: String,
    /// Random, so that a server knows its own marker from that of a copy of itself.
    pub token: String,
    /// Tells master keys apart, and reveals nothing of them.
    pub master_key: String,
    /// Whether all else in the store is encrypted under that key. Markers never are.
    pub is_encrypted: bool,
    pub at: Timestamp,
}

/// What a new owner found of the generations before its own.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Cut {
    generation: Generation,
    /// For each subject's directory, the last save of each generation.
    last: BTreeMap<String, Vec<SaveId>>,
}

impl Cut {
    pub(crate) fn history(&self, subject: &Subject, mut saves: Vec<SaveId>) -> Vec<SaveId> {
        let last = self.last.get(&subject.to_string()).map_or(&[][..], Vec::as_slice);
        saves.retain(|save| {
            save.generation >= self.generation
                || last.iter().any(|last| last.generation == save.generation && last >= save)
        });
        // A node that takes a subject over first repeats the save that it has picked, at the same instant.
        let (mut next, mut limit) = (None::<SaveId>, Timestamp::MAX);
        saves.reverse();
        saves.retain(|save| {
            match next {
                Some(next) if next.generation != save.generation => limit = Timestamp::MAX,
                Some(next) if next.term != save.term => limit = next.at,
                _ => {}
            }
            (save.at <= limit).then(|| next = Some(*save)).is_some()
        });
        saves.reverse();
        saves
    }
}

fn marker_name(generation: Generation) -> String {
    format!("{DIRECTORY}/{generation}")
}

fn dismissal_name(life: &str) -> String {
    format!("{DIRECTORY}/lost/{life}")
}

impl Store {
    async fn newest(&self, suffix: &str) -> Result<Option<Generation>> {
        let found = self.bucket().list(DIRECTORY).await?;
        Ok(found.iter().filter_map(|(name, _)| name.strip_suffix(suffix)?.parse().ok()).max())
    }

    /// `None` for a store that has never had one.
    pub async fn owner(&self) -> Result<Option<(Generation, Marker)>> {
        match self.newest("").await? {
            Some(generation) => {
                Ok(Some((generation, self.bucket().record_as(&marker_name(generation), false).await?)))
            }
            None => Ok(None),
        }
    }

    /// Fences the owner of the generation before. It fails with [`Error::Fenced`] if another was quicker.
    pub async fn claim(&self, generation: Generation, marker: &Marker) -> Result<()> {
        let (bucket, name) = (self.bucket(), marker_name(generation));
        if !bucket.create_as(&name, marker, false).await?
            && bucket.record_as::<Marker>(&name, false).await? != *marker
        {
            return Err(Error::Fenced);
        }
        Ok(())
    }

    /// Writes one object twice.
    pub async fn require_create_only(&self) -> Result<()> {
        let probe = async || self.bucket().create(&format!("{DIRECTORY}/probe"), Vec::new()).await;
        let refusal = "it does not honour create-only writes (If-None-Match), without which two servers could \
                       overwrite each other; use a store that does";
        if probe().await? && probe().await? { Err(Error::Unavailable(refusal.into())) } else { Ok(()) }
    }

    /// Decides, after a claim, which of the earlier owners' commits are history.
    pub async fn cut_off(&self, generation: Generation) -> Result<()> {
        let last_of_each = |saves: Vec<SaveId>| {
            saves
                .chunk_by(|one, other| one.generation == other.generation)
                .filter_map(<[_]>::last)
                .copied()
                .collect()
        };
        let last = self
            .histories()
            .await?
            .into_iter()
            .map(|(subject, saves)| (subject.to_string(), last_of_each(saves)));
        let cut = Cut { generation, last: last.collect() };
        self.bucket().create_record(&(marker_name(generation) + CUT), &cut).await.map(drop)
    }

    pub async fn check_fence(&self, generation: Generation) -> Result<()> {
        let dismissal = async {
            let Some(life) = self.0.life.get() else { return Ok(None) };
            self.bucket().size(&dismissal_name(life)).await
        };
        let successor = marker_name(generation + 1);
        match tokio::try_join!(self.bucket().size(&successor), dismissal)? {
            (Some(_), _) => Err(Error::Fenced),
            (_, Some(_)) => Err(Error::Unavailable("the cluster has given this node up for lost".into())),
            (None, None) => Ok(()),
        }
    }

    /// The nodes of a cluster share a generation, so each start of one has a name by which it can be fenced alone.
    pub fn write_as(&self, life: String) {
        drop(self.0.life.set(life));
    }

    /// Fences the writer that has this name.
    pub async fn dismiss(&self, life: &str) -> Result<()> {
        self.bucket().create(&dismissal_name(life), Vec::new()).await.map(drop)
    }

    pub(crate) async fn cut(&self) -> Result<Cut> {
        match self.newest(CUT).await? {
            Some(generation) => self.bucket().record(&(marker_name(generation) + CUT)).await,
            None => Ok(Cut::default()),
        }
    }

    pub(crate) async fn teams(&self) -> Result<Vec<String>> {
        let mut teams = self.bucket().top_directories().await?;
        teams.retain(|name| name != DIRECTORY);
        Ok(teams)
    }

    /// Oldest first.
    pub async fn history(&self, subject: &Subject) -> Result<Vec<SaveId>> {
        let (cut, saves) = tokio::try_join!(self.cut(), self.commits_of(subject))?;
        Ok(cut.history(subject, saves))
    }

    /// Every subject that has any.
    pub async fn histories(&self) -> Result<BTreeMap<Subject, Vec<SaveId>>> {
        let (cut, mut all) = (self.cut().await?, BTreeMap::new());
        for team in self.teams().await? {
            for (subject, saves) in self.commits_in(&team).await? {
                let history = cut.history(&subject, saves);
                all.extend((!history.is_empty()).then_some((subject, history)));
            }
        }
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_node_commits_after_another_has_picked_the_head_is_no_history() {
        let save = |(generation, term, second)| SaveId::new(generation, term, Timestamp::constant(second, 0));
        let kept = [(1, 0, 9), (2, 1, 1), (2, 1, 2), (2, 2, 2), (2, 2, 3), (2, 4, 3), (2, 4, 8)].map(save);
        let mut all = [&kept[..], &[(2, 1, 4), (2, 2, 5), (2, 3, 6)].map(save)].concat();
        all.sort();
        assert_eq!(Cut::default().history(&"a/saves/sandbox/b".parse().unwrap(), all), kept);
    }
}
