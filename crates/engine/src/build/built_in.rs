//! The templates that every server can make by itself, and does when one is first asked for.

use std::process::Stdio;
use std::sync::Arc;

use anyhow::Context;
use hibernal_image::{Recipe, Start, dockerfile};
use rustix::process::{Pid, Signal};
use tokio::io::AsyncReadExt;

use super::{Running, Work, job};
use crate::data_directory::SCRATCH;
use crate::model::Build;
use crate::{Caller, Engine, Error, Result};

pub const BASE_TEMPLATE: &str = "base";
pub const DOCKER_TEMPLATE: &str = "docker";
pub(super) const INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";
/// Where that template runs code, for OpenSandbox's SDKs and for E2B's.
pub const INTERPRETER_PORTS: [u16; 2] = [44771, 49999];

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
async fn bootstrap(engine: &Arc<Engine>, running @ Running { build, log, .. }: &Running) -> Result<()> {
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
