//! A step's command. It runs in a sandbox that has no record, whose disk then becomes the next tree.

use futures_util::TryStreamExt;
use hibernal_protocol::{CommandSpec, Exit, ExitReason, Request, Until};
use hibernal_runtime::Mode;
use serde_json::json;

use super::job::{Job, State};
use super::trees::MAX_TEMPLATE;
use crate::admission::{check_exec, require};
use crate::boot::{Shape, Unclaimed};
use crate::guest::Guest;
use crate::model::{CommandId, Quota, Resources, Size, SubvolumeId};
use crate::sandbox::{attachment, substitute_for};
use crate::subvolumes::Scratch;
use crate::{Error, Output, Result};

/// Compilers need more than most sandboxes do.
const LEAST_MEMORY: Size = Size::gib(4);

impl Job<'_> {
    pub(super) async fn run(
        &self,
        state: &State,
        argv: Vec<String>,
        user: Option<String>,
    ) -> Result<SubvolumeId> {
        let (env, user, cwd) = (state.variables(), user.or(self.user(state)), self.workdir(state));
        require(!argv.is_empty(), || "the command is empty".into()).and(check_exec(&argv, &env))?;
        let parts = json!(["run", argv, env, user, cwd]);
        let (id, substitute) = (CommandId::random().to_string(), substitute_for(&argv));
        let spec = CommandSpec { id, argv, substitute, env, user, workdir: cwd, ..CommandSpec::default() };
        self.step(state, parts, self.in_sandbox(state.tree, spec)).await
    }

    async fn in_sandbox(&self, tree: SubvolumeId, spec: CommandSpec) -> Result<Scratch> {
        let (engine, team) = (self.engine, &self.caller.team);
        let Quota { cpus, memory, .. } = engine.teams.get(team).quota;
        let enter = async {
            let is_limited = cpus.is_some() || memory.is_some();
            let turn = if is_limited { Some(engine.builds.turns.lock(team.clone()).await) } else { None };
            Ok((turn, engine.builds.places.acquire().await))
        };
        let _place = self.unless_cancelled(enter).await?;
        let most = memory.map_or(engine.host.memory, |most| most.min(engine.host.memory));
        let memory = self.running.build.memory.unwrap_or_default().max(LEAST_MEMORY).min(most);
        let cpus = cpus.map_or(engine.host.cpus, |most| most.clamp(1, engine.host.cpus.into()) as u32);
        let resources = Resources { cpus, memory, disk: MAX_TEMPLATE };
        let shape = Shape { template: tree, mode: Mode::Build, isolation: engine.isolation_for_builds()? };
        let Unclaimed { plan, booted, .. } = engine.prepare(shape, resources).await?;
        let limit = engine.settings.step_timeout;
        let late = |_| {
            Error::invalid(format!(
                "it has not ended after {} s, which is the server's --step-timeout",
                limit.as_secs()
            ))
        };
        let followed =
            async { tokio::time::timeout(limit, self.follow(&booted.guest, spec)).await.map_err(late)? };
        let ended = self.unless_cancelled(followed).await;
        booted.guest.disconnect();
        booted.instance.stop().await?;
        let disk = engine.own(plan.disk);
        match ended? {
            Exit { reason: ExitReason::OutOfMemory, .. } => {
                Err(Error::invalid(format!("it needs more than {memory} of memory")))
            }
            Exit { status, .. } if status.shell_code() != 0 => {
                Err(Error::invalid(format!("it exited with code {}", status.shell_code())))
            }
            _ => engine.with_pool(move |pool| pool.flatten(plan.disk.0)).await.map(|()| disk),
        }
    }

    async fn follow(&self, guest: &Guest, spec: CommandSpec) -> Result<Exit> {
        let mut output =
            attachment(guest.begin(&Request::Start { spec, until: Until::Exit }).await?).await?.output;
        loop {
            match output.try_next().await?.ok_or_else(|| Error::invalid("its sandbox has ended"))? {
                Output::Data { data, .. } => self.log.output(&data),
                Output::Exited(exit) => return Ok(exit),
                Output::Lost { .. } | Output::Interrupted(_) => {}
            }
        }
    }
}
