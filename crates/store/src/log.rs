//! A log for each subject, beside its saves. Thinning never touches it, and what is in it means nothing to the store.

use std::collections::HashMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Generation, Result, SaveId, Store, Subject, SubjectKind};

fn directory(subject: &Subject) -> String {
    format!("{}/operations/{}", subject.team, subject.id)
}

impl Store {
    /// Once this has returned, every later owner finds the entry. Entries are named and ordered as saves are.
    pub async fn append(&self, subject: &Subject, id: SaveId, entry: &impl Serialize) -> Result<()> {
        self.bucket().create_record(&format!("{}/{id}", directory(subject)), entry).await?;
        self.check_fence(id.generation).await
    }

    pub async fn entry<T: DeserializeOwned>(&self, subject: &Subject, id: SaveId) -> Result<T> {
        self.bucket().record(&format!("{}/{id}", directory(subject))).await
    }

    /// Oldest first.
    pub async fn log(&self, subject: &Subject) -> Result<Vec<SaveId>> {
        let found = self.bucket().list(&directory(subject)).await?;
        let mut entries: Vec<_> = found.iter().filter_map(|(name, _)| name.parse().ok()).collect();
        entries.sort_unstable();
        Ok(entries)
    }

    /// The same for all sandboxes.
    pub async fn logs(&self) -> Result<HashMap<Subject, Vec<SaveId>>> {
        let mut all = HashMap::<_, Vec<_>>::new();
        for team in self.teams().await? {
            for (name, _) in self.bucket().list(&format!("{team}/operations")).await? {
                if let Some((id, Ok(entry))) = name.split_once('/').map(|(id, entry)| (id, entry.parse())) {
                    let subject = Subject { team: team.clone(), kind: SubjectKind::Sandbox, id: id.into() };
                    all.entry(subject).or_default().push(entry);
                }
            }
        }
        all.values_mut().for_each(|entries| entries.sort_unstable());
        Ok(all)
    }

    pub async fn drop_entries(
        &self,
        generation: Generation,
        subject: &Subject,
        entries: &[SaveId],
    ) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        self.check_fence(generation).await?;
        self.bucket().delete(entries.iter().map(|id| format!("{}/{id}", directory(subject))).collect()).await
    }
}
