//! Making a sandbox.

use std::sync::Arc;
use std::time::Duration;

use hibernal_catalog::Change;
use hibernal_protocol::Env;
use jiff::Timestamp;

use crate::admission::{self, from_now, require};
use crate::boot::{Shape, Unclaimed};
use crate::model::{
    self, Deadline, DeadlineAction, Event, EventKind, Metadata, NetworkSettings, Reason, Resources, State,
    Template, Wake,
};
use crate::{Caller, Engine, Error, Result, Sandbox, WantedResources, crash, parse_duration};

/// Each API fills this in from its own defaults.
#[derive(Debug)]
pub struct NewSandbox {
    pub template: String,
    pub name: Option<String>,
    pub resources: WantedResources,
    pub timeout: Option<Duration>,
    pub on_deadline: DeadlineAction,
    pub wake: Wake,
    /// Makes the sandbox ephemeral.
    pub lifetime: Option<Duration>,
    pub network: NetworkSettings,
    pub metadata: Metadata,
    pub env: Env,
}

impl NewSandbox {
    /// Metadata is how an SDK that knows nothing of Hibernal asks for what its own API lacks.
    fn with_settings_from_metadata(mut self) -> Result<Self> {
        for (key, value) in &self.metadata {
            let Some(setting) = key.strip_prefix("hibernal.") else { continue };
            let unfit = |problem| Error::invalid(format!("metadata {key:?}: {problem}"));
            match setting {
                "name" => self.name = Some(value.clone()),
                "disk" => self.resources.disk = Some(value.parse().map_err(unfit)?),
                "lifetime" => self.lifetime = Some(parse_duration(value).map_err(unfit)?),
                _ => return Err(unfit("no such setting; there are name, disk and lifetime".into())),
            }
        }
        Ok(self)
    }

    fn check(&self) -> Result<()> {
        self.name.as_deref().map(admission::check_name).transpose()?;
        admission::check_metadata(self.metadata.iter())?;
        admission::check_exec(&[], &self.env)?;
        admission::check_ports(&self.network.public_ports)?;
        for span in self.timeout.into_iter().chain(self.lifetime) {
            require(!span.is_zero(), || "a timeout or lifetime must be above zero".into())?;
            from_now(span)?;
        }
        let fits_header = |host: &str| host.len() <= 255 && host.bytes().all(|byte| byte.is_ascii_graphic());
        require(self.network.host_header.as_deref().is_none_or(fits_header), || "that is no host name".into())
    }
}

impl Engine {
    pub async fn create(self: &Arc<Self>, caller: &Caller, new: NewSandbox) -> Result<Sandbox> {
        let new = new.with_settings_from_metadata()?;
        new.check()?;
        let (engine, caller) = (self.clone(), caller.clone());
        self.finish(async move {
            let _in_use = engine.template_use.read().await;
            let (template, resources, ()) = tokio::try_join!(
                engine.template(&caller, &new.template),
                engine.grant(new.resources, engine.default_resources()),
                engine.require_room(),
            )?;
            let shape = Shape { template: template.id, outbound: new.network.outbound };
            let unclaimed = engine.obtain(shape, resources).await?;
            match engine.describe(&unclaimed, template, resources, new) {
                Ok(record) => engine.claim(unclaimed, Arc::new(record)).await,
                Err(error) => {
                    engine.discard(unclaimed).await;
                    Err(error)
                }
            }
        })
        .await
    }

    async fn obtain(&self, shape: Shape, resources: Resources) -> Result<Unclaimed> {
        while let Some(spare) = self.spares.take(shape) {
            let fitted = spare.resources == resources
                || self.apply(&*spare.booted.instance, spare.disk, resources).await.is_ok();
            if fitted && spare.booted.guest.is_connected() {
                return Ok(spare);
            }
            self.discard(spare).await;
        }
        self.prepare(shape, resources).await
    }

    fn describe(
        &self,
        unclaimed: &Unclaimed,
        template: Template,
        resources: Resources,
        new: NewSandbox,
    ) -> Result<model::Sandbox> {
        let now = Timestamp::now();
        Ok(model::Sandbox {
            id: unclaimed.id.clone(),
            team: template.team,
            node: self.node.clone(),
            generation: 1,
            name: new.name,
            template: template.id,
            template_name: template.name,
            disk: unclaimed.disk,
            state: State::Running,
            reason: Reason::Requested,
            resources,
            deadline: new.timeout.map(|timeout| Deadline { at: now + timeout, timeout }),
            on_deadline: new.on_deadline,
            wake: new.wake,
            expires_at: new.lifetime.map(|lifetime| now + lifetime),
            network: new.network,
            metadata: new.metadata,
            sealed_env: self.keys.seal(&unclaimed.id, &new.env)?,
            token_rotation: 0,
            boots: 1,
            recovery: None,
            created_at: now,
            changed_at: now,
        })
    }

    async fn claim(self: &Arc<Self>, unclaimed: Unclaimed, record: Arc<model::Sandbox>) -> Result<Sandbox> {
        // The cell and its turn come first, since a list shows the sandbox from the moment of the commit.
        let sandbox = Sandbox::new(self, self.registry.insert(record.clone()));
        let turn = sandbox.turn().await;
        let event = Event { at: record.created_at, kind: EventKind::Created, reason: Reason::Requested };
        let changes = vec![
            Change::AddSandbox(record.clone()),
            Change::UnmarkDisposable(self.node.clone(), record.disk),
            Change::AddEvent { sandbox: record.id.clone(), event },
        ];
        if let Err(error) = self.catalog.commit(changes).await {
            self.discard(unclaimed).await;
            return Err(error.into());
        }
        crash::point("create.recorded");
        turn.go_live(unclaimed.booted.instance, Some(unclaimed.booted.guest));
        self.schedule.notice(&record);
        tracing::info!(sandbox = %record.id, template = record.template_name, "created");
        Ok(sandbox)
    }
}
