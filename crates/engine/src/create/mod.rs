//! Making a sandbox.

mod order;
mod request;

use std::sync::Arc;
use std::time::Instant;

use hibernal_catalog::{Change, OperationChange};
use hibernal_disk::Kind;
use jiff::Timestamp;

pub(crate) use self::order::Order;
pub use self::request::{NewSandbox, Worker};
use crate::boot::{Shape, Unclaimed};
use crate::model::{self, Deadline, Event, EventKind, Lineage, Reason, Resources, State};
use crate::mounts::MAX_MOUNTS;
use crate::teams::Reservation;
use crate::{
    Caller, Engine, Error, ErrorKind, Keyed, NewService, NewVolume, Result, Sandbox, Usage, crash, store,
};

pub const ENTRYPOINT: &str = "entrypoint";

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
