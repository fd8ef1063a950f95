//! Declared services: commands that start at every boot, and again when they fail.
//!
//! A run is an ordinary command tagged with the declaration's revision. That is all the state there is, so
//! a service is found again after a thaw, a restore, a fork or a restart of the server.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use hibernal_protocol::{CommandSpec, Control, Env, Exit, ExitStatus, Request, Scope, Selector, Until};

use super::output::attachment;
use super::turn::Turn;
use super::{Attachment, NewCommand, Output, Sandbox, journal, substitute_for};
use crate::admission::{check_name, require};
use crate::guest::Guest;
use crate::model::{Command, CommandId, Profile, Service, TeamId};
use crate::registry::Live;
use crate::{Engine, Error, ErrorKind, Result};

use super::commands::{SIGKILL, SIGTERM};

const MAX_SERVICES: usize = 32;
const FIRST_DELAY: Duration = Duration::from_millis(250);
/// A run that lasts this long also sets the delay back.
const LONGEST_DELAY: Duration = Duration::from_secs(30);
const GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub struct NewService {
    pub argv: Vec<String>,
    pub cwd: Option<String>,
    pub user: Option<String>,
}

#[derive(Debug)]
pub struct ServiceStatus {
    pub name: String,
    pub service: Service,
    /// The newest.
    pub run: Option<Command>,
}

impl Sandbox {
    /// It wakes nothing.
    pub async fn services(&self) -> Result<Vec<ServiceStatus>> {
        journal::catch_up(self).await?;
        let mut all = Vec::new();
        for (name, service) in self.present_record()?.services.clone() {
            all.push(ServiceStatus {
                run: self.engine.catalog.service_command(&self.id(), &name).await?,
                name,
                service,
            });
        }
        Ok(all)
    }

    pub async fn service(&self, name: &str) -> Result<ServiceStatus> {
        self.services().await?.into_iter().find(|status| status.name == name).ok_or_else(|| no_service(name))
    }

    /// Starts the service, in place of any that has the name. One that cannot be started is not declared.
    pub async fn put_service(&self, name: String, NewService { argv, cwd, user }: NewService) -> Result<()> {
        check_name(&name)?;
        let run = NewCommand { argv, cwd, user, ..NewCommand::default() };
        run.check()?;
        let mut service = Service {
            revision: CommandId::random(),
            argv: run.argv,
            cwd: run.cwd,
            user: run.user,
            sealed_env: None,
            ready: None,
        };
        // One from a template keeps what only a template can give it, when it is restarted.
        if let Some(old) = self.record().services.get(&name).filter(|old| old.argv == service.argv) {
            (service.sealed_env, service.ready) = (old.sealed_env.clone(), old.ready.clone());
        }
        self.change_service(name, Some(service)).await
    }

    pub async fn remove_service(&self, name: String) -> Result<()> {
        self.service(&name).await?;
        self.change_service(name, None).await
    }

    async fn change_service(&self, name: String, new: Option<Service>) -> Result<()> {
        let _busy = self.cell.activity.begin_request();
        self.cell.cancel_dump();
        self.transition(move |turn| async move {
            let (guest, live) = (turn.wake_for_access().await?, turn.require_live()?);
            let mut record = turn.draft()?;
            let old = record.services.remove(&name);
            record.services.extend(new.clone().map(|service| (name.clone(), service)));
            require(record.services.len() <= MAX_SERVICES, || {
                format!("a sandbox has at most {MAX_SERVICES} services")
            })?;
            live.keepers.lock().remove(&name).inspect(|keeper| keeper.abort());
            let swap = async {
                if let Some(old) = &old {
                    stop(&guest, old).await;
                }
                if let Some(new) = &new {
                    turn.start_service(&guest, &name, new).await?;
                }
                turn.save(record, Vec::new()).await
            };
            let result = swap.await;
            turn.keep_service(&live, &guest, &name);
            result
        })
        .await
    }

    async fn start_service(&self, guest: &Guest, name: &str, service: &Service) -> Result<Attachment> {
        let record = self.record();
        let spec = self.engine.service_spec(&record.team, (name, service), &record.profile, self.env()?);
        attachment(guest.begin(&Request::Start { spec, until: Until::Exit }).await?).await
    }
}

impl Turn {
    /// Looks after the service of that name, if there is one, for as long as the connection lasts.
    pub(super) fn keep_service(&self, live: &Arc<Live>, guest: &Guest, name: &str) {
        if let Some(service) = self.record().services.get(name).filter(|service| self.engine.starts(service))
        {
            let keeper =
                tokio::spawn(keep(Sandbox::clone(self), guest.clone(), name.into(), service.clone()));
            live.keepers.lock().insert(name.into(), keeper.abort_handle()).inspect(|earlier| earlier.abort());
        }
    }
}

fn no_service(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("the sandbox has no service {name:?}"))
}

/// For a service that the server declares, so that the same declaration is the same service.
pub(crate) fn revision_of(declaration: serde_json::Value) -> CommandId {
    crate::requests::fingerprint(declaration)[..16].parse().unwrap_or_else(|_| CommandId::random())
}

impl Engine {
    pub(crate) fn service_spec(
        &self,
        team: &TeamId,
        (name, service): (&str, &Service),
        profile: &Profile,
        sandbox_env: Env,
    ) -> CommandSpec {
        let Service { revision, argv, cwd, user, sealed_env, .. } = service.clone();
        // After a recovery without the master key it runs without them, as commands do.
        let env = sealed_env.and_then(|sealed| self.keys.unseal(team, &sealed).ok()).unwrap_or_default();
        CommandSpec {
            id: CommandId::random().to_string(),
            substitute: substitute_for(&argv),
            argv,
            workdir: profile.workdir.clone(),
            sandbox_env,
            env,
            cwd,
            user: user.or(profile.user.clone()),
            tag: Some(revision.to_string()),
            service: Some(name.into()),
            ..CommandSpec::default()
        }
    }
}

async fn find(guest: &Guest, service: &Service) -> Result<Attachment> {
    let command = Selector::Tag(service.revision.to_string());
    attachment(guest.begin(&Request::Attach { command, offset: None, until: Until::Exit }).await?).await
}

async fn exit_of(run: Result<Attachment>) -> Result<Option<Exit>> {
    let exit = async |output| Ok(if let Output::Exited(exit) = output { Some(exit) } else { None });
    std::pin::pin!(run?.output.try_filter_map(exit)).try_next().await
}

/// Reaches what an ended run has left behind too. It fails only if nothing is left.
async fn signal(guest: &Guest, service: &Service, signal: i32) {
    let action = Control::Signal { signal, scope: Scope::Tree };
    drop(
        guest
            .call::<()>(&Request::Control { command: Selector::Tag(service.revision.to_string()), action })
            .await,
    );
}

async fn stop(guest: &Guest, service: &Service) {
    for number in [SIGTERM, SIGKILL] {
        signal(guest, service, number).await;
        drop(tokio::time::timeout(GRACE, async { exit_of(find(guest, service).await).await }).await);
    }
}

async fn keep(sandbox: Sandbox, guest: Guest, name: String, service: Service) {
    let mut run = match find(&guest, &service).await {
        Err(error) if error.kind == ErrorKind::NotFound => {
            sandbox.start_service(&guest, &name, &service).await
        }
        found => found,
    };
    let mut delay = FIRST_DELAY;
    loop {
        let began = Instant::now();
        match exit_of(run).await {
            Ok(Some(Exit { status: ExitStatus::Code(0), .. })) => return,
            Err(error) if error.kind == ErrorKind::Interrupted => return,
            Err(error) => tracing::warn!(sandbox = %sandbox.id(), "cannot run the service {name}: {error}"),
            Ok(_) => {}
        }
        // A child that still holds the port would fail every later run.
        signal(&guest, &service, SIGKILL).await;
        if began.elapsed() > LONGEST_DELAY {
            delay = FIRST_DELAY;
        }
        tokio::time::sleep(delay).await;
        delay = (2 * delay).min(LONGEST_DELAY);
        run = sandbox.start_service(&guest, &name, &service).await;
    }
}
