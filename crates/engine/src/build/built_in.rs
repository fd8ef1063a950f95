//! The templates that every server can make by itself, and does when one is first asked for.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hibernal_image::{Recipe, Start, dockerfile};
use rustix::process::{Pid, Signal};
use tokio::io::AsyncReadExt;

use super::{Running, Work, job};
use crate::data_directory::SCRATCH;
use crate::model::{Build, BuildState, Template};
use crate::{Caller, Engine, Error, ErrorKind, Result, WantedResources};

pub const BASE_TEMPLATE: &str = "base";
pub const DOCKER_TEMPLATE: &str = "docker";
const INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";
/// Below the minute after which E2B's SDKs give a request up. They repeat one that is answered "not yet".
const FIRST_USE_PATIENCE: Duration = Duration::from_secs(45);

/// A Dockerfile, and a tar of the files beside it.
macro_rules! embedded {
    ($name:literal) => {
        (
            include_str!(concat!("../../../../templates/", $name, "/Dockerfile")),
            &include_bytes!(concat!(env!("OUT_DIR"), "/", $name))[..],
        )
    };
}

pub fn is_built_in(name: &str) -> bool {
    [BASE_TEMPLATE, DOCKER_TEMPLATE, INTERPRETER_TEMPLATE].contains(&name)
}

impl Engine {
    pub async fn start_built_in(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        no_cache: bool,
    ) -> Result<Build> {
        self.launch(caller, id, Work::BuiltIn { no_cache }).await.map(|running| running.build.clone())
    }

    pub(crate) async fn build_for_first_use(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
    ) -> Result<Template> {
        self.saver.require_complete(format_args!("template {name:?}"))?;
        let message = format!(
            "template {name:?} is being built for its first use, which takes a few minutes; try again"
        );
        let built = tokio::time::timeout(FIRST_USE_PATIENCE, self.await_built_in(caller, name, None)).await;
        built.unwrap_or(Err(Error::new(ErrorKind::Building, message)))
    }

    /// Joins a build of that name if there is one, other than the one that is `asking`.
    pub(super) async fn await_built_in(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        asking: Option<&Running>,
    ) -> Result<Template> {
        let alone = self.cache_locks.lock(format!("{} {name}", caller.team)).await;
        let is_other =
            |running: &Arc<Running>| asking.is_none_or(|asking| asking.build.name != running.build.name);
        let running = match (
            self.builds.named(&caller.team, name).into_iter().find(is_other),
            self.template(caller, name).await,
        ) {
            (_, Ok(template)) => return Ok(template),
            (Some(running), _) => running,
            (None, _) => {
                let build = self.request_build(caller, name, Vec::new(), WantedResources::default()).await?;
                self.launch(caller, build.id.as_str(), Work::BuiltIn { no_cache: false }).await?
            }
        };
        drop(alone);
        running.ended.cancelled().await;
        match self.build(caller, running.build.id.as_str()).await?.state {
            BuildState::Failed { message, .. } => Err(Error::new(
                ErrorKind::Conflict,
                format!("cannot build template {name:?} for its first use: {message}"),
            )),
            _ => self.template(caller, name).await,
        }
    }
}

/// The caller holds `template_use`.
pub(super) async fn run(
    engine: &Arc<Engine>,
    caller: &Caller,
    running: &Running,
    no_cache: bool,
) -> Result<()> {
    let name = running.build.name.as_str();
    let ((text, files), start) = match name {
        BASE_TEMPLATE => return bootstrap(engine, running).await,
        DOCKER_TEMPLATE => (embedded!("docker"), None),
        INTERPRETER_TEMPLATE => {
            let ready = Some("curl -sf http://127.0.0.1:49999/health".into());
            (
                embedded!("code-interpreter-v1"),
                Some(Start { command: Some("exec python3 -m hibernal_interpreter".into()), ready }),
            )
        }
        _ => {
            return Err(Error::invalid(format!(
                "{name:?} is no built-in template, so it needs a Dockerfile or an image"
            )));
        }
    };
    let hash = blake3::hash(files).to_string();
    if !engine.has_build_files(caller, &hash).await? {
        engine.put_build_files(&caller.team, &hash, files).await?;
    }
    let (ambient, docker) = (engine.settings.build_variables.clone(), name == DOCKER_TEMPLATE);
    job::run(
        engine,
        caller,
        running,
        Recipe { ambient, no_cache, start, docker, ..dockerfile::parse(text, Some(&hash), None)? },
    )
    .await
}

/// Ends the script with all that it has started.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        // It fails only if they have all ended.
        self.0.iter().for_each(|group| _ = rustix::process::kill_process_group(*group, Signal::KILL));
    }
}

/// The base template comes from Debian's packages alone, so that a server needs no registry.
async fn bootstrap(engine: &Engine, running @ Running { build, log, .. }: &Running) -> Result<()> {
    log.begin("base", "Debian, with debootstrap");
    let packed = async {
        let scratch = tempfile::tempdir_in(engine.settings.data_directory.join(SCRATCH))?;
        let (script, archive) = (scratch.path().join("base.sh"), scratch.path().join("base.tar"));
        tokio::fs::write(&script, include_str!("../../../../templates/base.sh")).await?;
        let mut bash = tokio::process::Command::new("bash");
        bash.args([&script, &archive]).env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        bash.envs(&engine.settings.build_variables)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        let mut child = bash.process_group(0).spawn().context("cannot run bash")?;
        let mut group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));
        let (mut output, mut buffer) = (child.stderr.take().context("bash has no output")?, [0; 4096]);
        while let count @ 1.. = output.read(&mut buffer).await? {
            log.output(&buffer[..count]);
        }
        let status = child.wait().await?;
        group.0 = None;
        anyhow::ensure!(status.success(), "it has failed");
        Ok(tokio::fs::File::open(archive).await?)
    };
    let packed = running.unless_cancelled(engine, async { packed.await.map_err(Error::unfit) }).await?;
    let template = engine.template_of_tar(&build.team, &build.name, packed).await?;
    engine.put_tags(&template, &build.name, &build.tags, &build.id).await.map(drop)
}
