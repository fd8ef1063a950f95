//! Reading every save back, and doing away with those that are damaged.

use std::collections::HashMap;
use std::sync::Arc;

use hibernal_store::{Address, Checker, Commit, SaveId, Subject, SubjectKind, unless};

use super::Care;
use crate::model::{EventKind, SubvolumeId};
use crate::{Caller, Engine, ErrorKind, Progress, Result};

#[derive(Debug, Default)]
pub struct Verified {
    pub saves: usize,
    pub damaged: Vec<Damaged>,
}

/// A sandbox, snapshot, volume or team with saves that cannot be restored.
#[derive(Debug)]
pub struct Damaged {
    pub kind: &'static str,
    pub id: String,
    /// Newest first, each with what is wrong.
    pub saves: Vec<(SaveId, String)>,
    pub newest_intact: Option<SaveId>,
    /// Whether its newest save is intact, and the damaged ones are gone.
    pub is_repaired: bool,
}

impl Engine {
    /// `progress` counts the bytes that are read. A repair saves afresh what the pool still has, and deletes the
    /// damaged saves of whatever then has an intact newest one.
    pub async fn verify(
        self: &Arc<Self>,
        caller: Caller,
        repair: bool,
        progress: Arc<Progress>,
    ) -> Result<Verified> {
        let engine = self.clone();
        self.finish(async move {
            let (store, mut report, mut checkers) =
                (engine.saver.store()?, Verified::default(), HashMap::new());
            if repair {
                engine.saver.generation().await?;
            }
            let mut logs = unless(&engine.stopping, store.logs()).await?;
            for (subject, history) in unless(&engine.stopping, store.histories()).await? {
                let checker = checkers
                    .entry(subject.team.clone())
                    .or_insert_with(|| store.checker(&subject.team, progress.clone()));
                let Subject { kind, id, .. } = subject.clone();
                let mut found = Damaged {
                    kind: kind.as_str(),
                    id,
                    saves: Vec::new(),
                    newest_intact: None,
                    is_repaired: false,
                };
                for save in history.iter().rev() {
                    match engine
                        .damage_in(checker, &Address { subject: subject.clone(), save: *save })
                        .await?
                    {
                        Some(damage) => found.saves.push((*save, damage)),
                        None => found.newest_intact = found.newest_intact.or(Some(*save)),
                    }
                }
                report.saves += history.len();
                if let Some(log) = logs.remove(&subject) {
                    report.damaged.extend(engine.verify_log(&subject, log, repair).await?);
                }
                if !found.saves.is_empty() {
                    store.distrust_packs(&subject.team);
                    found.is_repaired = repair && engine.repair(checker, &subject, &mut found).await?;
                    report.damaged.push(found);
                }
            }
            // Last, since it starts a save of the team, which could reuse a damaged pack.
            if repair {
                engine.log_act(&caller, EventKind::StoreRepaired, "verify --repair".into()).await?;
            }
            Ok(report)
        })
        .await
    }

    async fn verify_log(
        self: &Arc<Self>,
        subject: &Subject,
        log: Vec<SaveId>,
        repair: bool,
    ) -> Result<Option<Damaged>> {
        let (_, mut saves) = self.read_operations(subject, log).await?;
        // An entry goes when its log is rewritten.
        let present = unless(&self.stopping, self.saver.store()?.log(subject)).await?;
        saves.retain(|(entry, _)| present.contains(entry));
        if saves.is_empty() {
            return Ok(None);
        }
        let is_repaired = repair && self.load_named(&subject.id).await.is_ok();
        if is_repaired {
            self.rewrite_operations(subject).await?;
        }
        Ok(Some(Damaged {
            kind: "operations",
            id: subject.id.clone(),
            saves,
            newest_intact: None,
            is_repaired,
        }))
    }

    /// For a save whose `subvolumes` are about to be deleted. After damage, the next save takes nothing over for them.
    pub(crate) async fn read_back(
        &self,
        subject: &Subject,
        commit: &Commit,
        subvolumes: Vec<SubvolumeId>,
    ) -> Result<()> {
        let mut checker = self.saver.store()?.checker(&subject.team, Arc::default());
        let checked = unless(&self.stopping, checker.check(commit)).await;
        if matches!(checked, Err(hibernal_store::Error::Damaged(_))) {
            self.save_afresh(subject, subvolumes).await?;
        }
        Ok(checked?)
    }

    async fn damage_in(&self, checker: &mut Checker, address: &Address) -> Result<Option<String>> {
        let store = self.saver.store()?;
        let check = async { checker.check(&store.commit_at(address).await?).await };
        match unless(&self.stopping, check).await {
            // It may have been thinned meanwhile.
            Err(hibernal_store::Error::Damaged(damage)) => {
                Ok(store.has(address).await?.then(|| damage.to_string()))
            }
            result => Ok(result.map(|()| None)?),
        }
    }

    async fn repair(
        self: &Arc<Self>,
        checker: &mut Checker,
        subject: &Subject,
        found: &mut Damaged,
    ) -> Result<bool> {
        if found.newest_intact < found.saves.first().map(|(save, _)| *save) {
            let team = subject.team.as_str().into();
            let subvolumes = match subject.kind {
                SubjectKind::Team => {
                    self.catalog.templates(&team).await?.iter().map(|template| template.id).collect()
                }
                SubjectKind::Volume => {
                    self.volume_for(subject).await?.iter().map(|volume| volume.disk).collect()
                }
                SubjectKind::Snapshot => self
                    .catalog
                    .snapshot(&team, &subject.id)
                    .await?
                    .iter()
                    .flat_map(|it| it.subvolumes())
                    .collect(),
                SubjectKind::Sandbox => {
                    self.load_named(&subject.id).await.map(|it| it.record().subvolumes()).unwrap_or_default()
                }
            };
            // For one that this server does not know, a pass would be its deletion.
            if subvolumes.is_empty() && subject.kind != SubjectKind::Team {
                return Ok(false);
            }
            self.save_afresh(subject, subvolumes).await?;
            match self.save_now(subject.clone(), Care::Usual).await {
                Ok(Some(new)) if self.damage_in(checker, &new).await?.is_none() => {
                    found.newest_intact = Some(new.save)
                }
                Err(error) if error.kind != ErrorKind::Damaged => return Err(error),
                _ => return Ok(false),
            }
        }
        let is_damaged = |save: &SaveId| found.saves.iter().any(|(damaged, _)| damaged == save);
        self.heed(self.saver.store()?.forget(self.saver.generation().await?, subject, is_damaged).await)
            .await
            .map(|()| true)
    }
}
