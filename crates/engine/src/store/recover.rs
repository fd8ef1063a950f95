//! Taking over all that a store holds.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use hibernal_catalog::{Change, MeterChange};
use hibernal_store::{Marker, SaveId, Store, Subject, SubjectKind, unless};
use jiff::Timestamp;

use super::{Head, SandboxSave, SnapshotSave, definition};
use crate::keys::MasterKey;
use crate::model::{self, Command, Event, EventKind, Outcome, Reason, RecoveredSave, SandboxId, StateKind};
use crate::{Caller, Engine, Error, ErrorKind, Progress, Result, crash};

const PARALLEL: usize = 32;
/// This many numbers are skipped, since a client may have seen events that were never saved.
const UNSAVED_EVENTS: u32 = 100_000;
const PARALLEL_DOWNLOADS: usize = 4;

#[derive(Debug, Default)]
pub struct Recover {
    /// Restores everything and throws it away, without writing to the store.
    pub rehearse: bool,
    /// Fetches every sandbox now, and not on first use.
    pub prefetch: bool,
    /// The text of the lost server's `master.key`.
    pub master_key: Option<String>,
}

#[derive(Debug, Default)]
pub struct Recovered {
    pub sandboxes: Vec<RecoveredSandbox>,
    pub snapshots: usize,
    pub templates: usize,
    pub volumes: usize,
    /// Without it, sandboxes have new tokens and no variables.
    pub has_master_key: bool,
    /// What could not be recovered, or not from its newest save.
    pub problems: Vec<String>,
}

#[derive(Debug)]
pub struct RecoveredSandbox {
    pub id: SandboxId,
    pub name: Option<String>,
    pub save: RecoveredSave,
}

impl Engine {
    /// `progress` counts the bytes that are fetched. On a server that owns its store, it takes over only what it lacks.
    pub async fn recover(
        self: &Arc<Self>,
        caller: Caller,
        options: Recover,
        progress: Arc<Progress>,
    ) -> Result<Recovered> {
        let engine = self.clone();
        self.finish(async move {
            let mut report = Recovered::default();
            if options.rehearse {
                engine.rehearse(&options, &progress, &mut report).await?;
            } else {
                engine.take_over(&options, &mut report).await?;
                let detail = format!("{} sandboxes", report.sandboxes.len());
                engine.log_act(&caller, EventKind::StoreRecovered, detail).await?;
                engine.prefetch(options.prefetch, &progress, &mut report).await?;
            }
            Ok(report)
        })
        .await
    }

    async fn take_over(self: &Arc<Self>, options: &Recover, report: &mut Recovered) -> Result<()> {
        let store = self.saver.store()?;
        self.saver.await_standing().await;
        let (_alone, _in_use) = (self.saver.recovering.lock().await, self.template_use.read().await);
        let (_only_node, place) = self.lock_membership().await?;
        // Sandboxes are replaced only if this server is known not to be the owner, and never on a doubt.
        let owned = match self.check_standing().await {
            Err(error) if error.kind == ErrorKind::Conflict => false,
            result => result.map(|()| true)?,
        };
        if self.cluster.is_some() && !owned && place.as_ref().is_some_and(|known| !known.is_recovering) {
            let message = "a cluster recovers only into an empty database and empty volumes";
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        let (generation, marker) = self.owner_of_store().await?;
        self.use_master_key(options, &marker).await?;
        report.has_master_key = marker.master_key == self.keys.fingerprint();
        // An owner's saves need it meanwhile.
        let mut place = Some(place).filter(|_| !owned);
        if let Some(place) = &mut place {
            let generation = self.claim_store(place, Some((generation, marker)), true).await?;
            crash::point("recover.claimed");
            unless(&self.stopping, store.cut_off(generation)).await?;
            self.recover_meters(report).await?;
        }
        // What this server has deleted is still in the store until its mark is cleared.
        let is_news = |subject: &Subject| !owned || !self.saver.ledgers.lock().contains_key(subject);
        let (mut heads, mut logs) =
            (self.heads(store, is_news).await?, unless(&self.stopping, store.logs()).await?);
        while let Some(head) = heads.next().await {
            let log =
                head.as_ref().ok().and_then(|head| logs.remove(&head.address.subject)).unwrap_or_default();
            match async { self.adopt(head?, log, !owned, report).await }.await {
                Err(error) if error.kind == ErrorKind::Damaged => report.problems.push(error.message),
                result => result?,
            }
            crash::point("recover.adopted");
        }
        if let Some(place) = &mut place {
            // These are of sandboxes that were being purged, or had no save yet, unless a save could not be read.
            for (subject, log) in logs.iter().filter(|_| report.problems.is_empty()) {
                unless(&self.stopping, store.drop_entries(generation + 1, subject, log)).await?;
            }
            self.end_stray_meters().await?;
            self.complete_recovery(place).await?;
        }
        self.schedule.notice(Some(Timestamp::now()));
        self.janitor.look_for_unused_templates();
        Ok(())
    }

    pub(super) async fn owner_of_store(&self) -> Result<(hibernal_store::Generation, Marker)> {
        let empty = || {
            Error::new(
                ErrorKind::NotFound,
                "the store is empty; is --store the one that the lost server had?",
            )
        };
        unless(&self.stopping, self.saver.store()?.owner()).await?.ok_or_else(empty)
    }

    async fn use_master_key(&self, options: &Recover, marker: &Marker) -> Result<()> {
        let Some(key) =
            given_key(options, marker)?.filter(|key| key.fingerprint() != self.keys.fingerprint())
        else {
            return Ok(());
        };
        if self.cluster.is_some() {
            return Err(Error::new(
                ErrorKind::Conflict,
                "start the cluster's nodes with that master key instead",
            ));
        }
        for team in self.teams.all() {
            let sandboxes = self.catalog.count_by_state(&team.id).await?;
            if sandboxes.iter().any(|(state, _)| state != StateKind::Purged.as_str())
                || !team.secrets.is_empty()
                || !self.catalog.snapshots(&team.id, None, None, 1).await?.is_empty()
            {
                let message = "this server has sandboxes, snapshots or secrets under a master key of its own; recover on an empty one";
                return Err(Error::new(ErrorKind::Conflict, message));
            }
        }
        Ok(tokio::task::block_in_place(|| self.keys.replace_master(&self.settings.data_directory, &key))?)
    }

    /// Teams come before their sandboxes and snapshots.
    pub(super) async fn heads<'a>(
        &'a self,
        store: &'a Store,
        wanted: impl Fn(&Subject) -> bool,
    ) -> Result<impl futures_util::Stream<Item = Result<Head>> + Unpin + 'a> {
        let mut histories = unless(&self.stopping, store.histories()).await?;
        histories.retain(|subject, _| wanted(subject));
        let read = move |(subject, saves)| async move { self.head_among(store, &subject, saves).await };
        Ok(stream::iter(histories).map(read).buffered(PARALLEL).boxed())
    }

    async fn adopt(
        self: &Arc<Self>,
        head: Head,
        log: Vec<SaveId>,
        replaces: bool,
        report: &mut Recovered,
    ) -> Result<()> {
        let team = head.address.subject.team.as_str().into();
        // Its own record was not saved yet, or cannot be read. The operator can give it a key.
        if head.address.subject.kind != SubjectKind::Team && self.teams.find(&team).is_none() {
            report.problems.push(format!("team {team} comes back without its keys, secrets and settings"));
            self.change_team(&team, |_, _| Ok(((), Vec::new()))).await?;
        }
        match head.address.subject.kind {
            SubjectKind::Team if replaces => self.adopt_team(&head, report).await?,
            SubjectKind::Team => return Ok(()),
            SubjectKind::Volume => self.adopt_volume(&head.address, &head.commit, replaces, report).await?,
            SubjectKind::Sandbox => self.adopt_sandbox(&head, log, replaces, report).await?,
            SubjectKind::Snapshot => self.adopt_snapshot(&head, report).await?,
        }
        report.problems.extend(head.fallback());
        Ok(())
    }

    async fn adopt_snapshot(&self, head: &Head, report: &mut Recovered) -> Result<()> {
        let (Head { address, commit, .. }, mut changes) = (head, Vec::new());
        let SnapshotSave { snapshot, template } = definition(address, commit)?;
        if self.catalog.snapshot(&snapshot.team, snapshot.id.as_str()).await?.is_some() {
            return Ok(());
        }
        self.adopt_template(&template, address, commit).await?;
        let mut snapshot = head.revive_snapshot(snapshot, &self.node, &mut changes)?;
        self.keys.lock_if_foreign(&snapshot.sandbox, &mut snapshot.sealed_env);
        let mut outdated = None;
        if let Some(name) = &snapshot.name
            && self.catalog.snapshot(&snapshot.team, name).await?.is_some()
        {
            report.problems.push(format!(
                "snapshot {} has lost its name, {name:?}, to one of this server's",
                snapshot.id
            ));
            (snapshot.name, outdated) = (None, Some(address.subject.clone()));
        }
        changes.push(Change::AddSnapshot(snapshot.into()));
        self.commit_about(outdated, changes).await?;
        report.snapshots += 1;
        Ok(())
    }

    async fn adopt_sandbox(
        self: &Arc<Self>,
        head: &Head,
        log: Vec<SaveId>,
        replaces: bool,
        report: &mut Recovered,
    ) -> Result<()> {
        let Head { address, commit, .. } = head;
        let SandboxSave { sandbox: mut record, template, commands, events, meter } =
            definition(address, commit)?;
        let here = match self.peek(&record.id).await {
            Err(error) if error.kind == ErrorKind::NoSandbox => None,
            found => Some(found?),
        };
        if here.as_ref().is_some_and(|here| !replaces || here.require_own().is_err()) {
            return Ok(());
        }
        self.adopt_template(&template, address, commit).await?;
        let save = head.report(&record, commands.clone());
        self.keys.lock_if_foreign(&record.id, &mut record.sealed_env);
        // With a new save, a damaged one is no longer the newest.
        let mut is_outdated = head.damage.is_some();
        if let Some(name) = &record.name
            && record.state.is_present()
            && let Some(other) =
                self.catalog.sandbox_named(&record.team, name).await?.filter(|other| *other != record.id)
            && self.peek(&other).await?.record().state.is_present()
        {
            report.problems.push(format!("sandbox {} has lost its name, {name:?}, to {other}", record.id));
            (record.name, is_outdated) = (None, true);
        }
        let (is_present, mut rows) = (record.state.is_present(), Vec::new());
        let record =
            head.revive(model::Sandbox { resumes: false, ..record }, &save, &self.node, &mut rows)?;
        let outcome = (!save.memory).then_some(Outcome::Interrupted { at: save.at });
        let keep = |command| Change::PutCommand {
            sandbox: record.id.clone(),
            command: Command { outcome, ..command },
        };
        let (operations, damaged) = self.read_operations(&address.subject, log).await?;
        let forgotten = |(_, damage)| format!("{damage}, so sandbox {} may have forgotten a key", record.id);
        report.problems.extend(damaged.into_iter().map(forgotten));
        let (id, name) = (record.id.clone(), record.name.clone());
        let put = |(sequence, event)| Change::PutEvent { sandbox: id.clone(), sequence, event };
        let next = events.last().map_or(0, |(last, _)| *last).saturating_add(UNSAVED_EVENTS);
        let changes = rows.into_iter().chain(commands.into_iter().map(keep)).chain(operations);
        let meter = meter.map(|meter| MeterChange::Restore(meter.into()));
        let meter = meter.into_iter().chain([MeterChange::Interrupt(id.clone(), Some(address.save.at))]);
        let changes: Vec<_> =
            changes.chain(events.into_iter().map(put)).chain(meter.map(Change::Meters)).collect();
        let event = Event::now(EventKind::Recovered, Reason::HostLost)
            .about(format_args!("from save {}", address.save));
        match here {
            Some(sandbox) => sandbox.replace_with(record, address, event, changes).await?,
            None => {
                let record = Arc::new(record);
                let added = [Change::AddSandbox(record.clone()), put((next, event))];
                let subject = is_outdated.then(|| address.subject.clone());
                self.commit_about(
                    subject,
                    added.into_iter().chain(changes).chain([Change::meter_record(&record)]).collect(),
                )
                .await?;
            }
        }
        report.sandboxes.extend(is_present.then_some(RecoveredSandbox { id, name, save }));
        Ok(())
    }

    async fn prefetch(
        self: &Arc<Self>,
        wanted: bool,
        progress: &Arc<Progress>,
        report: &mut Recovered,
    ) -> Result<()> {
        let mut records = if wanted {
            self.catalog.sandboxes_in(&self.node, StateKind::Archived).await?
        } else {
            Vec::new()
        };
        records.retain(|record| record.reason == Reason::HostLost);
        let fetch = |record: model::Sandbox| async move {
            let fetched = async { self.load(&record.id).await?.prefetch(progress.clone()).await };
            fetched.await.err().map(|error| format!("sandbox {}: {error}", record.id))
        };
        for team in self.teams.all().iter().filter(|_| wanted) {
            for volume in self.catalog.volumes(&team.id).await? {
                report.problems.extend(
                    self.fetch_volume(&volume.id)
                        .await
                        .err()
                        .map(|error| format!("volume {}: {error}", volume.name)),
                );
            }
        }
        let problems: Vec<_> =
            stream::iter(records).map(fetch).buffer_unordered(PARALLEL_DOWNLOADS).collect().await;
        report.problems.extend(problems.into_iter().flatten());
        self.prime_spares().await
    }
}

pub(super) fn given_key(options: &Recover, marker: &Marker) -> Result<Option<MasterKey>> {
    let check = |text: &str| match MasterKey::parse(text) {
        Some(key) if key.fingerprint() == marker.master_key => Ok(key),
        Some(_) => {
            Err(Error::invalid("that is not the master key of the server which last wrote to the store"))
        }
        None => Err(Error::invalid("that is not the text of a master.key")),
    };
    options.master_key.as_deref().map(check).transpose()
}
