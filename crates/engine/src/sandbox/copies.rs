//! Snapshots and forks. Both copy the disk, and perhaps the memory, at one instant.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use hibernal_catalog::Change;
use hibernal_disk::Kind;
use hibernal_runtime::Image;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::Sandbox;
use super::turn::Turn;
use crate::admission::{self, require};
use crate::model::{Event, EventKind, MemoryImage, Reason, RequestKey, Size, Snapshot, State};
use crate::snapshots::Seed;
use crate::subvolumes::Scratch;
use crate::{Error, ErrorKind, Keyed, NewSandbox, Result, Usage, WantedResources, Worker, crash};

const MAX_FORKS: u32 = 100;

#[derive(Debug, Clone, Default)]
pub struct NewSnapshot {
    pub name: Option<String>,
    /// Whether a snapshot that has the name already gives way.
    pub replace: bool,
    /// By default memory is kept, except with Docker in a container. A stopped sandbox has none to keep.
    pub memory: Option<bool>,
    pub expires_after: Option<Duration>,
}

#[derive(Debug, Clone, Default)]
pub struct Fork {
    pub count: u32,
    /// For a single fork.
    pub name: Option<String>,
    /// By default memory is kept, except with Docker in a container, and for a worker that inherits no secrets.
    pub memory: Option<bool>,
    /// By default, what the source was first given.
    pub timeout: Option<Duration>,
    /// By default, what is left of the source's.
    pub lifetime: Option<Duration>,
    pub worker: Option<Worker>,
}

pub(super) enum Purpose {
    Asked(Option<RequestKey>),
    /// Of the state that a rollback replaces.
    Undo,
}

impl Sandbox {
    /// The sandbox stays in the state that it is in. With a key that has made a snapshot before, it returns that one.
    pub async fn snapshot(&self, new: NewSnapshot, keyed: Option<Keyed>) -> Result<Snapshot> {
        new.name.as_deref().map(admission::check_snapshot_name).transpose()?;
        new.expires_after.map(admission::check_span).transpose()?;
        let (sandbox, record) = (self.clone(), self.record());
        let take = async move {
            let claim = sandbox.engine.claim_key(&record.team, keyed, record.id.as_str()).await?;
            if let Some(claim) = &claim
                && let Some(made) =
                    sandbox.engine.catalog.snapshot_made_by(&record.team, &claim.request.key).await?
            {
                return claim.require_same(&made.request).map(|()| made);
            }
            let (turn, request) = (sandbox.turn().await, claim.as_ref().map(|claim| claim.request.clone()));
            let replaced = turn.make_way_for(&new).await?;
            turn.require_disk_for_snapshot().await?;
            turn.held_still(turn.keep_snapshot(new, Purpose::Asked(request), &replaced)).await
        };
        self.engine.finish(take).await
    }

    /// The memory is dumped once, however many forks there are. Each starts or fails by itself. With a key that has
    /// made forks before, it returns those, and makes only the rest.
    pub async fn fork(&self, fork: Fork, keyed: Option<Keyed>) -> Result<Vec<Result<Sandbox>>> {
        require((1..=MAX_FORKS).contains(&fork.count), || format!("count must be from 1 to {MAX_FORKS}"))?;
        let (source, record) = (self.clone(), self.record());
        let make = async move {
            let claim = source.engine.claim_key(&record.team, keyed, record.id.as_str()).await?;
            let mut forks = source.engine.made_before(source.caller()?, &claim).await?;
            if let count @ 1.. = fork.count.saturating_sub(forks.len() as u32) {
                let request = claim.as_ref().map(|claim| claim.request.clone());
                forks.extend(source.make_forks(Fork { count, ..fork }, request).await?);
            }
            // In the order in which a retry finds them.
            forks.sort_by_cached_key(|fork| {
                fork.as_ref().ok().map(|it| (it.record().created_at.as_microsecond(), it.id().to_string()))
            });
            Ok(forks)
        };
        match self.engine.finish(make).await {
            // One of its volumes is in use there, so the sandbox has to follow the request.
            Err(error) if matches!(error.kind, ErrorKind::Elsewhere(_)) => {
                self.here_or_elsewhere(async { Err(error) }).await
            }
            made => made,
        }
    }

    fn request_like_this(&self, fork: &Fork) -> Result<NewSandbox> {
        let record = self.present_record()?;
        let left = |at: Timestamp| at.duration_since(Timestamp::now()).try_into().unwrap_or(Duration::ZERO);
        let new = NewSandbox {
            template: record.template_name.clone(),
            source: record.source.clone(),
            entrypoint: None,
            keeps_attachments: true,
            docker: false,
            isolation: None,
            mounts: Vec::new(),
            name: fork.name.clone(),
            resources: WantedResources::default(),
            timeout: fork.timeout.or(record.deadline.map(|deadline| deadline.timeout)),
            on_deadline: record.on_deadline,
            wake: record.wake,
            lifetime: fork.lifetime.or(record.expires_at.map(left)),
            limits: self.engine.below_ceilings(&record.team, record.limits),
            worker: fork.worker.clone(),
            ingress: record.ingress.clone(),
            egress: Default::default(),
            saving: record.saving.clone(),
            metadata: record.metadata.clone(),
            env: if fork.worker.is_none() { self.given_env()? } else { Default::default() },
        };
        new.check().map(|()| new)
    }

    async fn make_forks(&self, fork: Fork, request: Option<RequestKey>) -> Result<Vec<Result<Sandbox>>> {
        let (engine, new) = (&self.engine, self.request_like_this(&fork)?);
        let may_keep_memory = new.may_inherit();
        require(may_keep_memory || fork.memory != Some(true), || {
            "memory may hold secrets, so a worker gets it only if it inherits them".into()
        })?;
        let turn = self.turn().await;
        turn.require_not_quarantined()?;
        engine.expect_room(self.caller()?, turn.record().resources).await?;
        turn.download().await?;
        let record = turn.present_record()?;
        let seed = Seed {
            disk: record.disk,
            files: crate::model::Size(record.shared.0 + self.disk_used().await?.0),
            services: record.services.clone(),
            env: self.given_env()?,
            origin: Some(format!("sandbox {}", record.id)),
            docker: record.docker,
            isolation: Some(record.isolation),
            mounts: record.mounts.clone(),
            egress: record.egress.clone(),
            ancestors: record.descent(),
            ..engine.seed_under(&record).await?
        };
        let mut order = engine.order(self.caller()?.clone(), seed, new).await?;
        // A fork of a worker is a worker too.
        if let (None, Some(parent)) = (&order.parent, &record.parent) {
            order.parent = Some(engine.parent_called(&order.caller, parent.as_str()).await?);
        }
        (order.request, order.heir_of) = (request, Some(record.id.clone()));
        let may_keep_memory = may_keep_memory && order.isolation == record.isolation;
        require(may_keep_memory || fork.memory != Some(true), || {
            format!("the fork has to have the isolation {}, to which no process can move", order.isolation)
        })?;
        engine.require_room().await?;
        let capture = async {
            let image = match (
                fork.memory.unwrap_or(may_keep_memory && record.can_keep_memory()),
                &record.memory,
                turn.cell.live(),
            ) {
                (true, Some(image), _) => {
                    let (scratch, copy) = engine.copy_image(image).await?;
                    Some((scratch, engine.open_image(&copy).await))
                }
                (true, None, Some(live)) => {
                    let dumped =
                        turn.dump(&live, &CancellationToken::new()).await.map_err(suggest_files_only)?;
                    let frozen = engine.catalog.has_started_operations(&record.id).await?;
                    Some((dumped.0, Ok(Image { directory: dumped.1, frozen })))
                }
                _ => None,
            };
            Ok((engine.copy(record.disk, Kind::Disk).await?, image, record.spans_up_to(Timestamp::now())))
        };
        let (first, image, spans) = turn.held_still(capture).await?;
        order.seed.spans = spans;
        drop(turn);

        // Copies that are made together share one transaction of the pool.
        let mut disks =
            futures_util::future::join_all((1..fork.count).map(|_| engine.copy(first.id, Kind::Disk))).await;
        disks.push(Ok(first));
        let directory = image.as_ref().map(|(_, directory)| directory.clone());
        let start = |disk: Result<Scratch>| {
            let (mut order, directory, resources) = (order.clone(), directory.clone(), record.resources);
            async move {
                order.reservation = engine.expect_room(&order.caller, resources).await?;
                let memory = directory.map(|image| (image, &order.caller.team, &order.seed.mounts[..]));
                let unclaimed =
                    engine.start_on(disk?, order.shape(), order.rules.clone(), resources, memory).await?;
                engine.claim(unclaimed, order, resources).await
            }
        };
        let starts: Vec<_> = disks.into_iter().map(start).collect();
        Ok(stream::iter(starts).buffered(engine.host.cpus as usize + 1).collect().await)
    }
}

fn suggest_files_only(error: Error) -> Error {
    match error.kind {
        ErrorKind::CannotDump => {
            Error { message: format!("ask for the files alone, without memory; {error}"), ..error }
        }
        _ => error,
    }
}

impl Turn {
    /// Returns the snapshot that has to go, if any.
    async fn make_way_for(&self, new: &NewSnapshot) -> Result<Vec<Snapshot>> {
        self.engine.require_room().await?;
        let (Some(name), team) = (&new.name, &self.record().team) else { return Ok(Vec::new()) };
        let taken =
            |what| Err(Error::new(ErrorKind::AlreadyExists, format!("a {what} is called {name:?} already")));
        match (
            self.engine.catalog.tags(team, Some(name)).await?.pop(),
            self.engine.catalog.snapshot(team, name).await?,
        ) {
            (Some(_), _) => taken("template"),
            (_, Some(_)) if !new.replace => taken("snapshot"),
            (_, old) => Ok(old.into_iter().collect()),
        }
    }

    /// Its memory is measured only afterwards, so one snapshot may pass the quota by that much.
    pub(super) async fn require_disk_for_snapshot(&self) -> Result<()> {
        let more = Usage::of_disk(self.disk_used().await?.max(Size(1)));
        self.engine.admit_more(&self.record().team, more).await.map(drop)
    }

    async fn copy_memory(&self) -> Result<Option<(Scratch, MemoryImage)>> {
        Ok(match (&self.record().memory, self.cell.live()) {
            (Some(image), _) if self.record().state == State::Archived => {
                let scratch = self.engine.stand_in_for(image.id).await?;
                let image = MemoryImage { id: scratch.id, is_copy: true, ..image.clone() };
                Some((scratch, image))
            }
            (Some(image), _) => Some(self.engine.copy_image(image).await?),
            (None, Some(live)) => {
                let (scratch, _) =
                    self.dump(&live, &CancellationToken::new()).await.map_err(suggest_files_only)?;
                let image = MemoryImage { is_copy: true, ..self.seal(&scratch).await? };
                Some((scratch, image))
            }
            (None, None) => None,
        })
    }

    /// The sandbox must be held still.
    pub(super) async fn keep_snapshot(
        &self,
        new: NewSnapshot,
        purpose: Purpose,
        replaced: &[Snapshot],
    ) -> Result<Snapshot> {
        let (engine, record) = (&self.engine, self.present_record()?);
        let (image, memory) = if new.memory.unwrap_or(record.can_keep_memory()) {
            self.copy_memory().await?.unzip()
        } else {
            (None, None)
        };
        let disk = match record.state {
            State::Archived => engine.stand_in_for(record.disk).await?,
            _ => engine.copy(record.disk, Kind::Snapshot).await?,
        };
        let plain = Snapshot::of(&record, disk.id, memory, self.disk_used().await?);
        let snapshot = Snapshot {
            name: new.name,
            is_undo: matches!(purpose, Purpose::Undo),
            request: if let Purpose::Asked(request) = purpose { request } else { None },
            expires_at: new.expires_after.map(|span| plain.created_at + span),
            ..plain
        };
        let event = self.attribute(Event::now(EventKind::Snapshotted, Reason::Requested).about(&snapshot.id));
        let mut changes = vec![
            Change::AddSnapshot(snapshot.clone().into()),
            Change::AddEvent { sandbox: self.id(), event },
        ];
        changes.extend(snapshot.subvolumes().map(|id| Change::UnmarkDisposable(record.node.clone(), id)));
        engine.replace_snapshots(replaced, changes).await?;
        image.into_iter().chain([disk]).for_each(|scratch| _ = scratch.keep());
        crash::point("snapshot.recorded");
        engine.schedule.notice(snapshot.expires_at);
        Ok(snapshot)
    }
}
