//! Making a sandbox.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hibernal_catalog::{Change, OperationChange};
use hibernal_disk::Kind;
use hibernal_net::Rules;
use hibernal_protocol::Env;
use hibernal_runtime::Mode;
use jiff::Timestamp;

use crate::admission::{self, require};
use crate::boot::{Shape, Unclaimed};
use crate::model::{
    self, Deadline, DeadlineAction, Event, EventKind, Ingress, Isolation, Lineage, Metadata, Reason,
    RequestKey, Resources, SandboxId, SaveSettings, State, TimeLimits, Wake,
};
use crate::mounts::MAX_MOUNTS;
use crate::snapshots::Seed;
use crate::teams::Reservation;
use crate::{
    Caller, EgressChange, Engine, Error, ErrorKind, Keyed, NewMount, NewService, NewVolume, Result, Sandbox,
    Usage, WantedResources, crash, docker, isolation, parse_duration, store,
};

pub const ENTRYPOINT: &str = "entrypoint";
/// For a worker that is given none.
const WORKER_LIFETIME: Duration = Duration::from_hours(1);

/// Each API fills this in from its own defaults.
#[derive(Debug, Clone)]
pub struct NewSandbox {
    /// A template, or else a snapshot, or a sandbox and one of its saves as `SANDBOX@POINT`.
    pub template: String,
    /// For the record alone.
    pub source: Option<model::Source>,
    /// Declared as the service [`ENTRYPOINT`], by default for the user that Docker would take.
    pub entrypoint: Option<NewService>,
    /// Without this, a snapshot's mounts, vault and entrypoint are left behind.
    pub keeps_attachments: bool,
    /// With the base template, it means the one that has Docker.
    pub docker: bool,
    /// By default a snapshot's, or else the server's.
    pub isolation: Option<Isolation>,
    /// Besides those of a snapshot.
    pub mounts: Vec<NewMount>,
    pub name: Option<String>,
    pub resources: WantedResources,
    pub timeout: Option<Duration>,
    pub on_deadline: DeadlineAction,
    pub wake: Wake,
    /// Makes the sandbox ephemeral.
    pub lifetime: Option<Duration>,
    /// The team's defaults fill these in, and the server's the idle time. An idle time of zero means never.
    pub limits: TimeLimits,
    pub worker: Option<Worker>,
    pub ingress: Ingress,
    /// From what a snapshot, a fork's source or a worker's parent has, or else from an open policy.
    pub egress: EgressChange,
    pub saving: SaveSettings,
    pub metadata: Metadata,
    pub env: Env,
}

/// Makes a sandbox ephemeral, and ends it with its parent.
#[derive(Debug, Clone)]
pub struct Worker {
    /// An id or a name.
    pub parent: String,
    /// Without this it gets no variables, secrets or header rules from its parent or its snapshot, and no memory, which may hold them.
    pub inherit_secrets: bool,
}

impl NewSandbox {
    /// Metadata is how an SDK that knows nothing of Hibernal asks for what its own API lacks.
    fn with_settings_from_metadata(mut self) -> Result<Self> {
        for (key, value) in &self.metadata {
            let Some(setting) = key.strip_prefix("hibernal.") else { continue };
            let unfit = |problem| Error::invalid(format!("metadata {key:?}: {problem}"));
            let duration = || parse_duration(value).map(Some).map_err(unfit);
            match setting {
                "name" => self.name = Some(value.clone()),
                "docker" => {
                    self.docker = value.trim().parse().map_err(|_| unfit("it is true or false".into()))?
                }
                "isolation" => self.isolation = Some(value.parse().map_err(unfit)?),
                "disk" => self.resources.disk = Some(value.parse().map_err(unfit)?),
                "idle" => (self.limits.idle, self.wake) = (duration()?, Wake::Always),
                "lifetime" => self.lifetime = duration()?,
                "max_age" => self.limits.max_age = duration()?,
                "save_interval" => self.saving.interval = duration()?,
                "max_lag" => self.saving.max_lag = duration()?,
                "leave_out" => {
                    let paths = value.split(',').map(str::trim).filter(|path| !path.is_empty());
                    self.saving.leave_out.extend(paths.map(Into::into));
                }
                "parent" => self.worker = Some(Worker { parent: value.clone(), inherit_secrets: false }),
                _ => {
                    return Err(unfit(
                        "no such setting; there are name, disk, docker, isolation, idle, lifetime, max_age, parent, \
                         save_interval, max_lag and leave_out".into(),
                    ));
                }
            }
        }
        Ok(self)
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.name.as_deref().map(admission::check_name).transpose()?;
        admission::check_metadata(self.metadata.iter())?;
        admission::check_exec(&[], &self.env)?;
        admission::check_ports(&self.ingress.public_ports)?;
        require(self.ingress.https_ports.len() <= 256 && !self.ingress.https_ports.contains(&0), || {
            "at most 256 ports can speak HTTPS, and there is no port 0".into()
        })?;
        admission::check_limits(self.limits)?;
        admission::check_saving(&self.saving)?;
        self.timeout.into_iter().chain(self.lifetime).try_for_each(admission::check_span)?;
        let fits_header = |host: &str| host.len() <= 255 && host.bytes().all(|byte| byte.is_ascii_graphic());
        require(self.ingress.host_header.as_deref().is_none_or(fits_header), || "that is no host name".into())
    }

    pub(crate) fn may_inherit(&self) -> bool {
        self.worker.as_ref().is_none_or(|worker| worker.inherit_secrets)
    }
}

/// A request whose names have been looked up.
#[derive(Debug, Clone)]
pub(crate) struct Order {
    pub(crate) caller: Caller,
    pub(crate) seed: Seed,
    pub(crate) new: NewSandbox,
    pub(crate) rules: Rules,
    pub(crate) isolation: Isolation,
    pub(crate) request: Option<RequestKey>,
    /// The sandbox of which this is a fork, and whose keys it gets as used.
    pub(crate) heir_of: Option<SandboxId>,
    /// With the count of its resets so far.
    pub(crate) parent: Option<(Sandbox, u32)>,
    pub(crate) reservation: Option<Arc<Reservation>>,
    /// They keep its volumes on this node.
    pub(crate) _volumes: Vec<Arc<()>>,
}

impl Order {
    pub(crate) fn shape(&self) -> Shape {
        Shape {
            template: self.seed.template,
            mode: if self.seed.docker { Mode::Docker } else { Mode::Plain },
            isolation: self.isolation,
        }
    }
}

impl Engine {
    /// With a key that has made a sandbox before, it returns that one.
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        new: NewSandbox,
        keyed: Option<Keyed>,
    ) -> Result<Sandbox> {
        let (began, mut new) = (Instant::now(), self.admit(caller, new)?);
        self.place(caller, &new).await?;
        let (engine, caller, wanted, is_free) =
            (self.clone(), caller.clone(), new.resources, new.mounts.is_empty());
        self.finish(async move {
            let claim = engine.claim_key(&caller.team, keyed, "create").await?;
            if let Some(made) = engine.made_before(&caller, &claim).await?.pop() {
                return made;
            }
            let _in_use = engine.template_use.read().await;
            let (seed, ()) =
                tokio::try_join!(engine.seed_or_build(&caller, &new.template), engine.require_room())?;
            let resources = engine.grant(new.resources, seed.resources).await?;
            let request = claim.as_ref().map(|claim| claim.request.clone());
            let entrypoint = new.entrypoint.take();
            let order = Order { request, ..engine.order(caller, seed, new).await? };
            let sandbox = engine.fill(order, resources).await?;
            engine.telemetry.note_create(began);
            let user = Some(sandbox.image_user());
            if let Some(service) = entrypoint.map(|it| NewService { user: it.user.or(user), ..it })
                && let Err(error) = sandbox.put_service(ENTRYPOINT.into(), service).await
            {
                sandbox.turn().await.purge(Reason::Reverted).await?;
                return Err(Error {
                    kind: ErrorKind::Invalid,
                    ..error.context("cannot start the entrypoint")
                });
            }
            Ok(sandbox)
        })
        .await
        .map_err(|error| if is_free { self.pass_on(error, wanted) } else { error })
    }

    /// Makes those of the volumes that do not exist, and keeps them only if it makes the sandbox too.
    pub async fn create_with_volumes(
        self: &Arc<Self>,
        caller: &Caller,
        new: NewSandbox,
        volumes: Vec<NewVolume>,
        keyed: Option<Keyed>,
    ) -> Result<Sandbox> {
        if volumes.is_empty() {
            return self.create(caller, new, keyed).await;
        }
        self.place(caller, &new).await?;
        let (engine, caller) = (self.clone(), caller.clone());
        self.finish(async move {
            let mut made = Vec::new();
            let create = async {
                // If there are more, the sandbox is refused.
                for volume in volumes.into_iter().take(MAX_MOUNTS) {
                    match engine.create_volume(&caller, volume).await {
                        Err(error) if error.kind == ErrorKind::AlreadyExists => {}
                        volume => made.push(volume?),
                    }
                }
                crate::after_hops(crate::cluster::SETTLED, engine.create(&caller, new, keyed)).await
            };
            let result = create.await;
            for volume in made.iter().filter(|_| result.is_err()) {
                // This fails where another sandbox has mounted it meanwhile.
                drop(volume.remove().await);
            }
            result
        })
        .await
    }

    /// Checks a request, and fills in the team's and the server's defaults.
    pub(crate) fn admit(&self, caller: &Caller, new: NewSandbox) -> Result<NewSandbox> {
        let mut new = new.with_settings_from_metadata()?;
        new.check()?;
        if new.docker && new.template == crate::BASE_TEMPLATE {
            new.template = crate::DOCKER_TEMPLATE.into();
        }
        if new.docker || new.template == crate::DOCKER_TEMPLATE {
            self.require_docker_allowed()?;
        }
        self.check_can_hold(&new.saving)?;
        new.limits = self.grant_limits(&caller.team, new.limits, new.wake)?;
        Ok(new)
    }

    /// Refuses early what [`Self::claim`] would, and frees memory if that is short.
    pub(crate) async fn expect_room(
        self: &Arc<Self>,
        caller: &Caller,
        resources: Resources,
    ) -> Result<Option<Arc<Reservation>>> {
        let reservation = self.reserve_quota(&caller.team, resources).await?;
        self.find_place().await?;
        self.find_memory().await.map(|()| reservation)
    }

    /// The caller holds `template_use`.
    async fn fill(self: &Arc<Self>, mut order: Order, resources: Resources) -> Result<Sandbox> {
        order.seed.check_fits(order.isolation, resources)?;
        order.reservation = self.expect_room(&order.caller, resources).await?;
        self.fetch_seed(&order.seed).await?;
        let unclaimed = if order.seed.disk != order.seed.template {
            let memory = match &order.seed.memory {
                Some(image) => {
                    Some((self.open_image(image).await, &order.caller.team, &order.seed.mounts[..]))
                }
                None => None,
            };
            self.start_on(
                self.copy(order.seed.disk, Kind::Disk).await?,
                order.shape(),
                order.rules.clone(),
                resources,
                memory,
            )
            .await?
        } else if let Some(warm) = self.start_warm(&order, resources).await? {
            warm
        } else {
            self.obtain(order.shape(), resources).await?
        };
        self.claim(unclaimed, order, resources).await
    }

    /// With the count of its resets so far.
    pub(crate) async fn parent_called(
        self: &Arc<Self>,
        caller: &Caller,
        reference: &str,
    ) -> Result<(Sandbox, u32)> {
        let found = self.sandbox_on_any_node(caller, reference).await?.present()?;
        let resets = found.require_not_quarantined().map(|()| found.record().resets)?;
        Ok((found, resets))
    }

    /// Decides what the new sandbox inherits.
    pub(crate) async fn order(
        self: &Arc<Self>,
        caller: Caller,
        mut seed: Seed,
        mut new: NewSandbox,
    ) -> Result<Order> {
        let mut parent = None;
        if let Some(worker) = &new.worker {
            let (found, resets) = self.parent_called(&caller, &worker.parent).await?;
            seed.env.extend(found.given_env()?);
            new.lifetime = new.lifetime.or(Some(WORKER_LIFETIME));
            self.inherit_egress(&caller.team, &mut seed.egress, &found.record().egress, &mut new.egress);
            parent = Some((found, resets));
        }
        if !new.keeps_attachments {
            seed.mounts.clear();
            seed.services.remove(ENTRYPOINT);
        }
        if !new.keeps_attachments || !new.may_inherit() {
            new.egress.vault.get_or_insert_default();
        }
        if !new.may_inherit() {
            (seed.env, seed.memory) = (Env::new(), None);
            seed.egress.secrets.clear();
            new.egress.headers.get_or_insert_default();
            seed.mounts.retain(|mount| !matches!(mount.source, model::MountSource::Bucket(_)));
        }
        if new.docker && !seed.docker {
            (seed.docker, seed.memory) = (true, None);
        }
        if seed.docker {
            self.require_docker_allowed()?;
        }
        let of_parent = parent.as_ref().map(|(parent, _)| parent.record().isolation);
        let isolation = self.choose_isolation(new.isolation, seed.isolation, of_parent).await?;
        seed.move_to(isolation)?;
        docker::fit_services(&mut seed.services, seed.docker);
        self.add_mounts(&caller, &mut seed.mounts, std::mem::take(&mut new.mounts)).await?;
        isolation::check_features(isolation, seed.docker, &seed.mounts)?;
        if seed.docker {
            docker::check_mounts(&seed.mounts)?;
        }
        let mut _volumes = Vec::new();
        for mount in seed.mounts.iter().filter(|_| self.cluster.is_some()) {
            if let model::MountSource::Volume { id, .. } = &mount.source {
                _volumes.push(self.volume_users.add(id));
                self.fetch_volume(id).await?;
            }
        }
        let held = self.take_placeholders(&caller.team, &mut new.env);
        // What is asked for now wins over what is inherited under the same name.
        seed.egress.secrets.retain(|variable, _| !new.env.contains_key(variable));
        seed.egress.secrets.extend(held.clone());
        new.egress.secrets.iter_mut().for_each(|secrets| secrets.extend(held.clone()));
        seed.egress = self.admit_egress(&caller.team, seed.egress, std::mem::take(&mut new.egress)).await?;
        let rules = self.rules_of(&caller.team, &seed.egress)?;
        new.env = std::mem::take(&mut seed.env).into_iter().chain(new.env).collect();
        admission::check_exec(&[], &new.env)?;
        new.saving.leave_out.append(&mut seed.leave_out);
        isolation::check_saving(isolation, &new.saving)?;
        Ok(Order {
            caller,
            seed,
            new,
            rules,
            isolation,
            request: None,
            heir_of: None,
            parent,
            reservation: None,
            _volumes,
        })
    }

    async fn obtain(self: &Arc<Self>, shape: Shape, resources: Resources) -> Result<Unclaimed> {
        while let Some(spare) = self.spares.take(shape, resources) {
            let fitted = spare.plan.resources == resources
                || self.apply(&*spare.booted.instance, &spare.plan, resources).await.is_ok();
            if fitted && spare.booted.guest.is_connected() {
                return Ok(spare);
            }
            self.discard(spare).await;
        }
        self.prepare(shape, resources).await
    }

    fn describe(&self, unclaimed: &Unclaimed, order: Order, resources: Resources) -> Result<model::Sandbox> {
        let (Order { caller, seed, new, request, heir_of, parent, .. }, now) = (order, Timestamp::now());
        Ok(model::Sandbox {
            id: unclaimed.plan.id.clone(),
            owner: caller.key.name.clone(),
            team: caller.team,
            node: self.node.clone(),
            generation: 1,
            name: new.name,
            template: seed.template,
            template_name: seed.template_name,
            source: new.source,
            profile: seed.profile,
            docker: seed.docker,
            isolation: unclaimed.plan.shape.isolation,
            mounts: seed.mounts,
            disk: unclaimed.plan.disk,
            shared: seed.files,
            memory: None,
            dump_failure: None,
            state: State::Running,
            resumes: false,
            reason: Reason::Requested,
            resources,
            deadline: new.timeout.map(|timeout| Deadline { at: now + timeout, timeout }),
            on_deadline: new.on_deadline,
            wake: new.wake,
            expires_at: new.lifetime.map(|lifetime| now + lifetime),
            limits: new.limits,
            held_until: None,
            asleep_since: None,
            parent: parent.map(|(parent, _)| parent.id()),
            services: seed.services,
            ingress: new.ingress,
            egress: seed.egress,
            quarantine: None,
            ancestors: seed.ancestors,
            saving: new.saving,
            has_stale_saves: false,
            metadata: new.metadata,
            sealed_env: self.keys.seal(&unclaimed.plan.id, &new.env)?,
            token_rotation: 0,
            resets: 0,
            boots: 1,
            oom_kills: 0,
            lineage: Lineage::after(heir_of.map(|_| seed.spans).unwrap_or_default()),
            request,
            recovery: unclaimed.loss.clone(),
            told: model::Told { boots: 1, recovery: None },
            created_at: now,
            changed_at: now,
        })
    }

    pub(crate) async fn claim(
        self: &Arc<Self>,
        unclaimed: Unclaimed,
        mut order: Order,
        resources: Resources,
    ) -> Result<Sandbox> {
        let (detail, by) = (order.seed.origin.clone(), Some(order.caller.name.clone()));
        let event = Event { detail, by, ..Event::now(EventKind::Created, Reason::Requested) };
        let (parent, heir_of, caller) = (order.parent.clone(), order.heir_of.clone(), order.caller.clone());
        let (reservation, _volumes) = (order.reservation.take(), order._volumes.clone());
        let recorded = async {
            // A spare has had none so far, and has run nothing.
            self.network.enforce(&unclaimed.booted.link, order.rules.clone()).await?;
            let record = Arc::new(self.describe(&unclaimed, order, resources)?);
            for mount in &record.mounts {
                self.attach(&*unclaimed.booted.instance, &record, mount).await?;
            }
            let _in_use = self.hold_volumes(&record).await?;
            drop(reservation);
            let _within_quota = self.admit_more(&record.team, Usage::of_new(resources)).await?;
            let place = self.find_place().await?;

            // The cell and its turn come first, since a list shows the sandbox from the moment of the commit.
            let turn = Sandbox::new(self, self.registry.insert(record.clone())).turn().await;
            drop(place);
            let mut changes = vec![
                Change::AddSandbox(record.clone()),
                Change::meter_record(&record),
                Change::UnmarkDisposable(self.node.clone(), record.disk),
                Change::AddEvent { sandbox: record.id.clone(), event },
            ];
            let inherit = heir_of.clone().map(|source| OperationChange::Inherit(source, self.saver.tick()));
            changes.extend(inherit.map(|keys| Change::Operations(record.id.clone(), keys)));
            self.commit_about(store::of_sandbox(&record), changes).await?;
            self.telemetry.count(EventKind::Created, Reason::Requested);
            Ok(turn)
        };
        let turn = match recorded.await {
            Ok(turn) => turn,
            Err(error) => {
                self.discard(unclaimed).await;
                return Err(error);
            }
        };
        crash::point("create.recorded");
        let (sandbox, record) = (Sandbox::clone(&turn), turn.record());
        turn.run_on(unclaimed.booted).await;
        self.schedule.notice(record.due_at());
        tracing::info!(sandbox = %record.id, template = record.template_name, "created");
        // A parent that ended or was reset meanwhile did not see this worker.
        if let Some((parent, resets)) = parent
            && self
                .catalog
                .sandbox(&parent.id())
                .await?
                .is_none_or(|now| !now.state.is_present() || now.resets != resets)
        {
            turn.purge(Reason::ParentEnded).await?;
            return Err(Error::new(
                ErrorKind::Conflict,
                "the worker's parent was removed or reset meanwhile",
            ));
        }
        // Its keys went with it, perhaps before they were copied.
        if let Some(source) = heir_of
            && self
                .catalog
                .sandbox(&source)
                .await?
                .is_none_or(|source| matches!(source.state, State::Purged { .. }))
        {
            turn.purge(Reason::ParentEnded).await?;
            return Err(Error::new(ErrorKind::Conflict, "the fork's source was purged meanwhile"));
        }
        sandbox.opened_by(&caller).ok_or_else(|| Error::no_sandbox(&record.id))
    }
}
