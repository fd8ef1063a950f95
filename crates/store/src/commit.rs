//! Commits: the small records that make saves exist, and their names.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Blob, Generation, Result, Store, Tree};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SubjectKind {
    /// Its templates and keys.
    Team,
    Volume,
    Sandbox,
    Snapshot,
}

impl SubjectKind {
    const ALL: [Self; 4] = [Self::Team, Self::Volume, Self::Sandbox, Self::Snapshot];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Team => "team",
            Self::Volume => "volume",
            Self::Sandbox => "sandbox",
            Self::Snapshot => "snapshot",
        }
    }
}

/// What a series of saves is of.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Subject {
    pub team: String,
    pub kind: SubjectKind,
    pub id: String,
}

/// Its directory in the store.
impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/saves/{}/{}", self.team, self.kind.as_str(), self.id)
    }
}

impl FromStr for Subject {
    type Err = ();

    fn from_str(text: &str) -> std::result::Result<Self, ()> {
        let [team, "saves", kind, id] = text.split('/').collect::<Vec<_>>()[..] else { return Err(()) };
        let kind = SubjectKind::ALL.into_iter().find(|known| known.as_str() == kind).ok_or(())?;
        Ok(Self { team: team.into(), kind, id: id.into() })
    }
}

/// Names a save among its subject's, and orders it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SaveId {
    pub generation: Generation,
    /// In a cluster it rises when the subject goes to another node, so that no clock decides whose saves are newer.
    pub term: u32,
    /// The instant that it shows, in whole milliseconds.
    pub at: Timestamp,
}

impl SaveId {
    pub fn new(generation: Generation, term: u32, at: Timestamp) -> Self {
        Self { generation, term, at: Timestamp::from_millisecond(at.as_millisecond()).unwrap_or(at) }
    }
}

impl fmt::Display for SaveId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (generation, millis) = (self.generation, self.at.as_millisecond());
        match self.term {
            0 => write!(formatter, "g{generation}-{millis}"),
            term => write!(formatter, "g{generation}.{term}-{millis}"),
        }
    }
}

impl FromStr for SaveId {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let parse = || {
            let (generation, millis) =
                text.strip_prefix('g')?.split_once('-').filter(|(_, at)| at.len() == 13)?;
            let (generation, term) = generation.split_once('.').unwrap_or((generation, "0"));
            Some(Self {
                generation: generation.parse().ok()?,
                term: term.parse().ok()?,
                at: Timestamp::from_millisecond(millis.parse().ok()?).ok()?,
            })
        };
        // A later save has to be able to come after it.
        let has_room = |id: &Self| id.term < u32::MAX && id.generation < Generation::MAX;
        parse().filter(|id| id.to_string() == text && has_room(id)).ok_or("this is no id of a save")
    }
}

impl TryFrom<String> for SaveId {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<SaveId> for String {
    fn from(id: SaveId) -> Self {
        id.to_string()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub subject: Subject,
    pub save: SaveId,
}

/// The name of its commit.
impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.subject, self.save)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    pub trees: BTreeMap<String, Tree>,
    pub blobs: BTreeMap<String, Blob>,
    /// The subject's records, which mean nothing to the store.
    pub definition: serde_json::Value,
}

impl Store {
    pub async fn commit_at(&self, address: &Address) -> Result<Commit> {
        self.bucket().record(&address.to_string()).await
    }

    pub async fn has(&self, address: &Address) -> Result<bool> {
        Ok(self.bucket().size(&address.to_string()).await?.is_some())
    }

    /// All commits of a subject, oldest first, whether or not they are history.
    pub(crate) async fn commits_of(&self, subject: &Subject) -> Result<Vec<SaveId>> {
        let found = self.bucket().list(&subject.to_string()).await?;
        let mut saves: Vec<_> = found.iter().filter_map(|(name, _)| name.parse().ok()).collect();
        saves.sort_unstable();
        Ok(saves)
    }

    /// The same for every subject of a team.
    pub(crate) async fn commits_in(&self, team: &str) -> Result<BTreeMap<Subject, Vec<SaveId>>> {
        let (prefix, mut all) = (format!("{team}/saves"), BTreeMap::<_, Vec<_>>::new());
        for (name, _) in self.bucket().list(&prefix).await? {
            let Some((subject, Ok(save))) =
                name.rsplit_once('/').map(|(subject, save)| (subject, save.parse()))
            else {
                continue;
            };
            // Its trees could not be told from garbage.
            let unknown = || crate::Error::corrupt(format!("{prefix}/{name}"), "it is of an unknown kind");
            all.entry(format!("{prefix}/{subject}").parse().map_err(|()| unknown())?).or_default().push(save);
        }
        all.values_mut().for_each(|saves| saves.sort_unstable());
        Ok(all)
    }

    /// Deletes the saves of a subject that `unwanted` picks. The newest goes last, so that no older one takes its place.
    pub async fn forget(
        &self,
        generation: Generation,
        subject: &Subject,
        unwanted: impl Fn(&SaveId) -> bool,
    ) -> Result<()> {
        let saves = self.commits_of(subject).await?.into_iter().filter(unwanted);
        let mut names: Vec<_> = saves.map(|save| format!("{subject}/{save}")).collect();
        let Some(newest) = names.pop() else { return Ok(()) };
        self.check_fence(generation).await?;
        self.bucket().delete(names).await?;
        self.bucket().delete(vec![newest]).await
    }
}
