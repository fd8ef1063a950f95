//! Whether this server may write to its store.
//!
//! It claims a new generation at every start. So of two servers with copies of one data directory, or of a server and
//! an older backup of itself, only one can go on. A cluster claims one for all of its nodes, which keep it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hibernal_catalog::{Change, OperationChange};
use hibernal_store::{Generation, Marker, SubjectKind, unless};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::MutexGuard;

use super::{Saver, of_sandbox, of_snapshot, of_team, of_volume};
use crate::locks::Guard;
use crate::model::{self, CommandId, StateKind, TeamId};
use crate::{Engine, Error, ErrorKind, Result, StoreSettings};

const RETRY: Duration = Duration::from_secs(1);
/// For a first answer from the store, and for one to a check of the fence.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Standing {
    /// With what has kept the server from finding out.
    Unknown(Option<String>),
    Owner(Generation),
    /// The store is another installation's.
    Foreign,
    /// Another server had taken the store over by this time.
    Fenced(Timestamp),
}

/// What this server remembers of its store.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Membership {
    url: String,
    installation: String,
    generation: Generation,
    /// Those of the last claim that was tried and of the marker before it, as a crash leaves it open which is newest.
    tokens: [String; 2],
    fenced_at: Option<Timestamp>,
    /// Set while a recovery has not yet taken everything over.
    pub(super) is_recovering: bool,
    /// A marker says so too, but whoever can write to the bucket can change that.
    is_encrypted: bool,
    /// For each generation since the last recovery that has saved anything, a time that none of its saves is after.
    pub(super) horizons: BTreeMap<Generation, Timestamp>,
}

impl Membership {
    /// A cluster's generation has no horizon.
    fn shared(mut self) -> Self {
        self.horizons.insert(self.generation, Timestamp::MAX);
        self
    }

    /// Whether records have to be encrypted, before the store has been asked.
    pub(super) fn expects_encryption(known: Option<&Self>, settings: &StoreSettings) -> bool {
        let same = known.filter(|known| Some(&known.url) == settings.url.as_ref());
        same.map_or(settings.encrypts, |known| known.is_encrypted)
    }
}

impl Standing {
    pub(super) fn before_asking(membership: Option<&Membership>, settings: &StoreSettings) -> Self {
        let same = membership.filter(|membership| Some(&membership.url) == settings.url.as_ref());
        same.and_then(|membership| membership.fenced_at).map_or(Self::Unknown(None), Self::Fenced)
    }

    /// What a person should know, unless all is well.
    pub fn problem(&self) -> Option<String> {
        Some(match self {
            Self::Owner(_) => return None,
            Self::Unknown(cause) => cause.clone().unwrap_or_else(|| "the store has not answered yet".into()),
            Self::Foreign => "the store belongs to another installation, so nothing is saved; \"hibernal recover\" takes it over".into(),
            Self::Fenced(_) => "another server has taken the store over, so nothing is saved and this one's copies do not \
                                run; \"hibernal recover\" takes it back"
                .into(),
        })
    }

    pub(super) fn generation(&self) -> Result<Generation> {
        let kind = match self {
            Self::Owner(generation) => return Ok(*generation),
            Self::Unknown(_) => ErrorKind::Unavailable,
            Self::Foreign | Self::Fenced(_) => ErrorKind::Conflict,
        };
        Err(Error::new(kind, self.problem().unwrap_or_default()))
    }
}

impl Saver {
    /// Waits for the store's first answer.
    pub(super) async fn await_standing(&self) {
        let mut standing = self.standing.subscribe();
        drop(tokio::time::timeout(PATIENCE, standing.wait_for(|now| *now != Standing::Unknown(None))).await);
    }

    pub(crate) async fn generation(&self) -> Result<Generation> {
        self.store()?;
        self.await_standing().await;
        self.standing.borrow().generation()
    }

    /// Fails while the store may have sandboxes and keys that this server does not know of. A client that took one for
    /// missing would make it anew, and run its commands again.
    pub(crate) fn require_complete(&self, what: impl std::fmt::Display) -> Result<()> {
        let standing = self.standing.borrow();
        let is_complete = match *standing {
            Standing::Foreign => false,
            Standing::Unknown(_) => self.store.is_none() || self.was_member,
            Standing::Owner(_) | Standing::Fenced(_) => true,
        };
        let problem = || {
            format!(
                "{what} is not known here, but may be in the store: {}",
                standing.problem().unwrap_or_default()
            )
        };
        if is_complete { Ok(()) } else { Err(Error::new(ErrorKind::Unavailable, problem())) }
    }

    pub(crate) fn require_not_fenced(&self) -> Result<()> {
        let standing = self.standing.borrow();
        if matches!(*standing, Standing::Fenced(_)) { standing.generation().map(drop) } else { Ok(()) }
    }

    pub(crate) fn knows_standing(&self) -> bool {
        self.store.is_none() || !matches!(*self.standing.borrow(), Standing::Unknown(_))
    }

    /// Whether another server may be running this sandbox.
    pub(crate) fn has_lost(&self, record: &model::Sandbox) -> bool {
        matches!(*self.standing.borrow(), Standing::Fenced(at) if record.is_persistent() && record.created_at < at)
    }

    pub(super) fn set_standing(&self, standing: Standing) {
        if self.standing.send_replace(standing.clone()) != standing {
            standing.problem().inspect(|problem| tracing::warn!("{problem}"));
            self.changed.notify_one();
        }
    }
}

impl Engine {
    /// Asks the store whether this server is still its owner.
    pub(crate) async fn check_standing(self: &Arc<Self>) -> Result<()> {
        let (store, generation) = (self.saver.store()?, self.saver.standing.borrow().generation()?);
        let answer = tokio::time::timeout(PATIENCE, store.check_fence(generation)).await;
        self.heed(
            answer.unwrap_or_else(|_| Err(hibernal_store::Error::Unavailable("it does not answer".into()))),
        )
        .await
    }

    /// Passes a result on, having acted on it if it shows that this server has been replaced.
    pub(super) async fn heed<T>(self: &Arc<Self>, result: hibernal_store::Result<T>) -> Result<T> {
        let standing = self.saver.standing.borrow().clone();
        if let (Err(hibernal_store::Error::Fenced), Standing::Owner(generation)) = (&result, standing)
            // The result may be that of an earlier generation of this very server.
            && matches!(self.saver.store()?.check_fence(generation).await, Err(hibernal_store::Error::Fenced))
        {
            self.saver.set_standing(Standing::Fenced(Timestamp::now()));
        }
        Ok(result?)
    }

    pub(super) async fn remember(
        &self,
        place: &mut Option<Membership>,
        membership: Membership,
    ) -> Result<()> {
        let record = serde_json::to_string(&membership).map_err(anyhow::Error::from)?;
        self.catalog.commit(vec![Change::PutMembership(record)]).await?;
        *place = Some(membership);
        Ok(())
    }

    /// Claims the generation after the one that was `found`. A recovery has to be [completed](Self::complete_recovery).
    pub(super) async fn claim_store(
        self: &Arc<Self>,
        place: &mut Option<Membership>,
        found: Option<(Generation, Marker)>,
        is_recovering: bool,
    ) -> Result<Generation> {
        let (url, token) =
            (self.settings.store.url.clone().unwrap_or_default(), CommandId::random().to_string());
        let generation = found.as_ref().map_or(1, |(newest, _)| newest + 1);
        let is_same = |known: &&Membership| !is_recovering && (found.is_some() || known.url == url);
        let horizons = place.as_ref().filter(is_same).map(|known| known.horizons.clone()).unwrap_or_default();
        if found.is_none() && !horizons.is_empty() {
            let message = "the store is empty, though this server has saved to it; check that it is mounted and \
                           reached as before, or name another prefix to start afresh";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let is_encrypted = self.agree_on_encryption(found.as_ref().map(|(_, marker)| marker))?;
        unless(&self.stopping, self.saver.store()?.require_create_only()).await?;
        // It may be a new store, or a copy of the old one that lacks the latest saves.
        if is_recovering
            || place
                .as_ref()
                .is_none_or(|known| known.url != url || generation < known.generation || found.is_none())
        {
            self.mark_everything().await?;
        }
        let (installation, before) = match found {
            Some((_, marker)) => (marker.installation, marker.token),
            None => (CommandId::random().to_string(), String::new()),
        };
        let fenced_at = place.as_ref().and_then(|known| known.fenced_at).filter(|_| is_recovering);
        let tokens = [token.clone(), before];
        self.remember(
            place,
            Membership {
                url,
                installation: installation.clone(),
                generation,
                tokens,
                fenced_at,
                is_recovering,
                is_encrypted,
                horizons,
            },
        )
        .await?;
        let marker = Marker {
            installation,
            node: self.node.to_string(),
            token,
            master_key: self.keys.fingerprint(),
            is_encrypted,
            at: Timestamp::now(),
        };
        unless(&self.stopping, self.saver.store()?.claim(generation, &marker)).await?;
        Ok(generation)
    }

    /// A store is encrypted from its first object or not at all.
    pub(super) fn is_encrypted(&self, found: Option<&Marker>) -> Result<bool> {
        let wanted = self.saver.store()?.encrypts() || self.settings.store.encrypts;
        match found {
            Some(marker) if wanted && !marker.is_encrypted => Err(Error::new(
                ErrorKind::Conflict,
                "the store was begun without --encrypt-store, or has been tampered with; name a new prefix, to which \
                 all is then saved",
            )),
            _ => Ok(found.map_or(wanted, |marker| marker.is_encrypted)),
        }
    }

    fn agree_on_encryption(&self, found: Option<&Marker>) -> Result<bool> {
        let is_encrypted = self.is_encrypted(found)?;
        found.iter().try_for_each(|marker| require_readable(marker, &self.keys.fingerprint()))?;
        self.saver.store()?.use_key(&self.keys.for_store(), is_encrypted);
        Ok(is_encrypted)
    }

    pub(super) async fn complete_recovery(&self, place: &mut Option<Membership>) -> Result<()> {
        let Some(known) = place.clone() else { return Ok(()) };
        let generation = known.generation;
        let known = if self.cluster.is_some() { known.shared() } else { known };
        self.remember(place, Membership { fenced_at: None, is_recovering: false, ..known }).await?;
        self.saver.set_standing(Standing::Owner(generation));
        Ok(())
    }

    async fn mark_everything(&self) -> Result<()> {
        let (mut subjects, mut changes, now) = (Vec::new(), Vec::new(), self.saver.tick());
        for state in StateKind::PRESENT.into_iter().chain([StateKind::Removed]) {
            for record in self.catalog.sandboxes_in(&self.node, state).await? {
                subjects.extend(of_sandbox(&record));
                changes.push(Change::Operations(record.id, OperationChange::MarkUnsaved(now)));
            }
        }
        for team in self.teams.all().iter().map(|team| team.id.clone()) {
            subjects
                .extend(self.catalog.snapshots(&team, None, None, u32::MAX).await?.iter().map(of_snapshot));
            subjects
                .extend(self.catalog.volumes(&team).await?.iter().map(|volume| of_volume(&team, &volume.id)));
            subjects.push(of_team(&team));
        }
        self.commit_about(subjects, changes).await
    }

    /// In a cluster, any node may have changed it.
    pub(super) async fn lock_membership(&self) -> Result<(Guard, MutexGuard<'_, Option<Membership>>)> {
        let (only_node, mut place) =
            (self.shared_locks.lock("store".into()).await?, self.saver.membership.lock().await);
        if self.cluster.is_some() {
            *place = self.catalog.membership().await?;
        }
        Ok((only_node, place))
    }

    /// Looks at the store again once another node has taken it over for the cluster.
    pub(crate) async fn follow_recovery(&self) -> Result<()> {
        if *self.saver.standing.borrow() == Standing::Foreign
            && let Ok(place) = self.saver.membership.try_lock()
            && self
                .catalog
                .membership()
                .await?
                .is_some_and(|now: Membership| !now.is_recovering && Some(now) != *place)
        {
            self.saver.standing.send_replace(Standing::Unknown(None));
        }
        Ok(())
    }

    /// The generation that the cluster has already, or else one that this node claims for it.
    async fn share_store(
        self: &Arc<Self>,
        place: &mut Option<Membership>,
        found: Option<(Generation, Marker)>,
    ) -> Result<Generation> {
        let refuse = |message: &str| Err(Error::new(ErrorKind::Conflict, message));
        let is_alone = self.catalog.members(&self.node).await?.len() == 1;
        match (&found, &*place) {
            (Some((_, marker)), _) if marker.master_key != self.keys.fingerprint() => {
                return refuse("the store was written with another master key than HIBERNAL_MASTER_KEY");
            }
            (_, Some(known)) if !is_alone && Some(&known.url) != self.settings.store.url.as_ref() => {
                return refuse("the cluster's other nodes have another --store");
            }
            (Some((newest, marker)), Some(known))
                if known.tokens[0] == marker.token
                    && Some(&known.url) == self.settings.store.url.as_ref()
                    && known.clone().shared() == *known =>
            {
                return self.agree_on_encryption(Some(marker)).map(|_| *newest);
            }
            _ => {}
        }
        let generation = self.claim_store(place, found, false).await?;
        if let Some(known) = place.clone() {
            self.remember(place, known.shared()).await?;
        }
        Ok(generation)
    }

    async fn find_standing(self: &Arc<Self>) -> Result<()> {
        let (_only_node, mut place) = self.lock_membership().await?;
        if !matches!(*self.saver.standing.borrow(), Standing::Unknown(_)) {
            return Ok(());
        }
        let found = unless(&self.stopping, self.saver.store()?.owner()).await?;
        let standing = match (&found, &*place) {
            (Some((_, marker)), known)
                if known.as_ref().is_none_or(|known| known.installation != marker.installation) =>
            {
                Standing::Foreign
            }
            (Some(_), Some(known)) if known.is_recovering => {
                known.fenced_at.map_or(Standing::Foreign, Standing::Fenced)
            }
            (Some((newest, marker)), Some(known))
                if !known.tokens.contains(&marker.token)
                    && (marker.node != self.node.as_str() || *newest >= known.generation) =>
            {
                Standing::Fenced(Timestamp::now())
            }
            _ => {
                let before = place.as_ref().map(|known| known.generation);
                let generation = match self.cluster {
                    Some(_) => self.share_store(&mut place, found).await?,
                    None => self.claim_store(&mut place, found, false).await?,
                };
                // The keys may have changed while no store was known, and the operator's does with a start.
                let mut teams = self.teams.all();
                teams.retain(|team| {
                    self.cluster.is_none() || before != Some(generation) || team.id == TeamId::default()
                });
                self.commit_about(teams.iter().map(|team| of_team(&team.id)), Vec::new()).await?;
                Standing::Owner(generation)
            }
        };
        self.saver.set_standing(standing);
        Ok(())
    }

    /// Every step can be repeated, as it is after a restart.
    async fn give_way(self: &Arc<Self>) -> Result<()> {
        let mut place = self.saver.membership.lock().await;
        let (Standing::Fenced(at), Some(known)) = (self.saver.standing.borrow().clone(), place.clone())
        else {
            return Ok(());
        };
        let url = self.settings.store.url.clone().unwrap_or_default();
        let remembered = self.remember(&mut place, Membership { fenced_at: Some(at), url, ..known }).await;
        let mut affected: Vec<_> = self.saver.ledgers.lock().keys().cloned().collect();
        affected.retain(|subject| subject.kind == SubjectKind::Sandbox);
        let give_way = async |subject: hibernal_store::Subject| match self.load_named(&subject.id).await {
            Ok(sandbox) if self.saver.has_lost(&sandbox.record()) => sandbox.give_way().await,
            _ => Ok(()),
        };
        futures_util::future::join_all(affected.into_iter().map(give_way))
            .await
            .into_iter()
            .chain([remembered])
            .collect()
    }
}

pub(super) fn require_readable(marker: &Marker, fingerprint: &str) -> Result<()> {
    crate::admission::require(!marker.is_encrypted || marker.master_key == fingerprint, || {
        "the store is encrypted, and nothing in it can be read without its master key; give it with --master-key".into()
    })
}

pub(super) async fn run(engine: Arc<Engine>) {
    let mut standings = engine.saver.standing.subscribe();
    while !engine.stopping.is_cancelled() {
        let standing = standings.borrow_and_update().clone();
        let is_done = match standing {
            Standing::Unknown(_) => {
                let failed = |error: &Error| {
                    engine.saver.standing.send_if_modified(|now| {
                        let is_new =
                            matches!(now, Standing::Unknown(cause) if cause.as_ref() != Some(&error.message));
                        if *now == Standing::Unknown(None) {
                            tracing::warn!("nothing is saved for now: {error}");
                        }
                        is_new.then(|| *now = Standing::Unknown(Some(error.message.clone()))).is_some()
                    });
                };
                engine.find_standing().await.inspect_err(failed).is_ok()
            }
            Standing::Fenced(_) => engine
                .give_way()
                .await
                .inspect_err(|error| tracing::warn!("cannot give way: {error}"))
                .is_ok(),
            Standing::Owner(_) | Standing::Foreign => true,
        };
        let next =
            async { if is_done { drop(standings.changed().await) } else { tokio::time::sleep(RETRY).await } };
        engine.stopping.run_until_cancelled(next).await;
    }
}
