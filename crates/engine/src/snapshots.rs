//! Snapshots as things of their own, which outlive their sandbox and which new sandboxes start from.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use hibernal_catalog::{Change, Cursor};
use hibernal_protocol::Env;

use crate::cluster::{Ask, Note, Whereabouts};
use crate::model::{
    Egress, Isolation, MemoryImage, Mount, Profile, Resources, SandboxId, Services, Size, Snapshot, Span,
    SubvolumeId, TeamId, Template,
};
use crate::store::Head;
use crate::subvolumes::Scratch;
use crate::{Caller, Engine, Error, ErrorKind, Page, Result, admission, store};

/// What a sandbox starts from: a template, a snapshot or another sandbox.
#[derive(Debug, Clone)]
pub(crate) struct Seed {
    pub(crate) template: SubvolumeId,
    pub(crate) template_name: String,
    pub(crate) profile: Profile,
    pub(crate) docker: bool,
    /// That of the sandbox whose disk it has. A template suits any.
    pub(crate) isolation: Option<Isolation>,
    pub(crate) mounts: Vec<Mount>,
    pub(crate) egress: Egress,
    /// The sandboxes whose files it has.
    pub(crate) ancestors: Vec<SandboxId>,
    /// The template itself, where nothing lies over it.
    pub(crate) disk: SubvolumeId,
    /// The size of what lies over the template.
    pub(crate) files: Size,
    pub(crate) memory: Option<MemoryImage>,
    pub(crate) resources: Resources,
    pub(crate) services: Services,
    pub(crate) env: Env,
    pub(crate) leave_out: BTreeSet<PathBuf>,
    /// Whose writes the disk has.
    pub(crate) spans: Vec<Span>,
    /// For the event log.
    pub(crate) origin: Option<String>,
    /// Subvolumes that exist only for the sake of this seed.
    pub(crate) _scratch: Arc<Vec<Scratch>>,
}

impl Engine {
    pub(crate) fn seed_of_template(&self, Template { id, name, defaults, .. }: Template) -> Seed {
        let usual = self.default_resources();
        Seed {
            template: id,
            template_name: name,
            profile: defaults.profile,
            docker: defaults.docker,
            isolation: None,
            mounts: Vec::new(),
            egress: Egress::default(),
            ancestors: Vec::new(),
            disk: id,
            files: Size(0),
            memory: None,
            // The template may come from a larger host.
            resources: Resources {
                cpus: defaults.cpus.unwrap_or(usual.cpus).min(self.host.cpus),
                memory: defaults.memory.unwrap_or(usual.memory).min(self.host.memory),
                disk: defaults.disk.unwrap_or(usual.disk),
            },
            services: defaults.services,
            env: Env::new(),
            leave_out: BTreeSet::new(),
            spans: Vec::new(),
            origin: None,
            _scratch: Arc::default(),
        }
    }

    /// For the template that a sandbox has.
    pub(crate) async fn seed_under(&self, record: &crate::model::Sandbox) -> Result<Seed> {
        let template = self
            .catalog
            .template_by_id(record.template)
            .await?
            .ok_or_else(|| Error::no_sandbox(&record.id))?;
        Ok(Seed { template_name: record.template_name.clone(), ..self.seed_of_template(template) })
    }

    /// For another node's, it stands for what the store has of that.
    pub(crate) async fn seed_of_snapshot(&self, mut snapshot: Snapshot) -> Result<Seed> {
        let mut scratch = Vec::new();
        if snapshot.node != self.node {
            let head = self.await_saved(&snapshot).await?;
            if self.stored(snapshot.disk).await?.is_some_and(|it| !it.saved.partial.is_empty()) {
                let message = format!(
                    "the snapshot has files that are left out of its save, and that only node {} has",
                    snapshot.node
                );
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            scratch = vec![self.reserve().await?, self.reserve().await?];
            let (disk, id) = (scratch[0].id, scratch[1].id);
            self.catalog.commit(store::stand_ins(&head.address, &head.commit, disk, Some(id))?).await?;
            let memory = snapshot.memory.filter(|_| store::has_memory(&head.commit));
            (snapshot.disk, snapshot.memory) = (disk, memory.map(|image| MemoryImage { id, ..image }));
        }
        Ok(Seed {
            env: self.keys.unseal(&snapshot.sandbox, &snapshot.sealed_env)?,
            origin: Some(format!("snapshot {}", snapshot.name.as_deref().unwrap_or(snapshot.id.as_str()))),
            template: snapshot.template,
            template_name: snapshot.template_name,
            profile: snapshot.profile,
            docker: snapshot.docker,
            isolation: Some(snapshot.isolation),
            mounts: snapshot.mounts,
            egress: snapshot.egress,
            ancestors: snapshot.ancestors,
            disk: snapshot.disk,
            files: snapshot.files,
            memory: snapshot.memory,
            resources: snapshot.resources,
            services: snapshot.services,
            leave_out: snapshot.leave_out,
            spans: snapshot.spans,
            _scratch: scratch.into(),
        })
    }

    async fn await_saved(&self, snapshot: &Snapshot) -> Result<Head> {
        let subject = store::of_snapshot(snapshot);
        let mut head = self.head_of(&subject).await?;
        if head.is_none()
            && let Whereabouts::Serving(address) = self.whereabouts(&snapshot.node).await?
        {
            self.ask(address, Ask::Save(subject.clone())).await?;
            head = self.head_of(&subject).await?;
        }
        let message =
            || format!("snapshot {} is on another node, which has not saved it yet; try again", snapshot.id);
        head.ok_or_else(|| Error::new(ErrorKind::Unavailable, message()))
    }

    pub(crate) async fn seed(self: &Arc<Self>, caller: &Caller, reference: &str) -> Result<Seed> {
        if let Some((sandbox, point)) = reference.split_once('@') {
            return self
                .sandbox_on_any_node(caller, sandbox)
                .await?
                .seed_of_save(point.to_owned().into())
                .await;
        }
        match self.template(caller, reference).await {
            Ok(template) => Ok(self.seed_of_template(template)),
            Err(missing) => {
                self.seed_of_snapshot(self.catalog.snapshot(&caller.team, reference).await?.ok_or(missing)?)
                    .await
            }
        }
    }

    pub(crate) async fn seed_or_build(self: &Arc<Self>, caller: &Caller, reference: &str) -> Result<Seed> {
        match self.seed(caller, reference).await {
            Err(error) if error.kind == ErrorKind::NotFound && crate::is_built_in(reference) => {
                Ok(self.seed_of_template(self.build_for_first_use(caller, reference).await?))
            }
            found => found,
        }
    }

    /// By id or name.
    pub async fn snapshot(&self, caller: &Caller, reference: &str) -> Result<Snapshot> {
        self.snapshot_of(&caller.team, reference).await
    }

    pub(crate) async fn snapshot_of(&self, team: &TeamId, reference: &str) -> Result<Snapshot> {
        let missing = || {
            let message = format!(
                "snapshot {reference:?} was not found; \"hibernal snapshot ls\" lists those that exist"
            );
            Error::new(ErrorKind::NotFound, message)
        };
        self.catalog.snapshot(team, reference).await?.ok_or_else(missing)
    }

    /// Newest first. `sandbox` is an id, even one that is long gone, or the name of one that is known.
    pub async fn snapshots(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: Option<&str>,
        after: Option<Cursor>,
        limit: u32,
    ) -> Result<Page<Snapshot>> {
        admission::check_page(limit)?;
        let sandbox = match sandbox.map(|reference| (reference, reference.parse::<SandboxId>())) {
            Some((name, Err(_))) => Some(self.sandbox_on_any_node(caller, name).await?.id()),
            found => found.and_then(|(_, id)| id.ok()),
        };
        let found = self.catalog.snapshots(&caller.team, sandbox.as_ref(), after.as_ref(), limit + 1).await?;
        Ok(Page::of(found, limit, Cursor::after_snapshot))
    }

    /// Sandboxes that started from it have copies of their own.
    pub async fn remove_snapshot(self: &Arc<Self>, caller: &Caller, reference: &str) -> Result<()> {
        let (engine, snapshot) = (self.clone(), self.snapshot(caller, reference).await?);
        self.finish(async move { engine.replace_snapshots(&[snapshot], Vec::new()).await }).await
    }

    /// Deletes `old`, in one commit with `changes`.
    pub(crate) async fn replace_snapshots(&self, old: &[Snapshot], changes: Vec<Change>) -> Result<()> {
        let mut marks = Vec::new();
        for snapshot in old {
            marks.extend(snapshot.subvolumes().map(|id| Change::MarkDisposable(snapshot.node.clone(), id)));
            if snapshot.node != self.node {
                marks.push(
                    Note::Changed(store::of_snapshot(snapshot), snapshot.subvolumes().collect())
                        .to(&snapshot.node)?,
                );
            }
        }
        let deletions = old.iter().map(|snapshot| Change::DeleteSnapshot(snapshot.id.clone()));
        let new = changes
            .iter()
            .filter_map(|change| if let Change::AddSnapshot(new) = change { Some(&**new) } else { None });
        let subjects: Vec<_> = old.iter().chain(new).map(store::of_snapshot).collect();
        let changes: Vec<_> = deletions.chain(marks).chain(changes).collect();
        self.commit_about(subjects, changes).await?;
        old.iter()
            .filter(|it| it.node == self.node)
            .flat_map(Snapshot::subvolumes)
            .for_each(|id| self.janitor.dispose(id));
        Ok(())
    }
}
