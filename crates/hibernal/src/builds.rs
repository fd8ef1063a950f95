//! Starting a build, and following it.

use anyhow::{Context, Result, bail};
use clap::Args;
use futures_util::TryStreamExt;
use hibernal_api::wire::{Build, BuildLine, Login, NewBuild};
use hibernal_engine::is_built_in;

use crate::client::{self, Call, Client};
use crate::lifecycle::Sizes;
use crate::print;

#[derive(Debug, Args)]
pub(crate) struct Credentials {
    /// For a registry. The password is read from standard input
    #[arg(long, value_name = "NAME")]
    username: Option<String>,
    /// The registry that they are for [default: that of the image which is imported]
    #[arg(long, value_name = "HOST", requires = "username")]
    registry: Option<String>,
}

impl Credentials {
    pub(crate) fn read(self, default: Option<String>) -> Result<Vec<Login>> {
        let Some(username) = self.username else { return Ok(Vec::new()) };
        let registry =
            self.registry.or(default).context("say with --registry which registry the password is for")?;
        if std::io::IsTerminal::is_terminal(&std::io::stdin()) {
            bail!("the password is read from standard input; pipe it in, so that it is not shown");
        }
        let password = std::io::read_to_string(std::io::stdin()).context("cannot read the password")?;
        Ok(vec![Login {
            registry,
            username,
            password: password.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into(),
        }])
    }
}

/// How the template's sandboxes start.
#[derive(Debug, Args)]
pub(crate) struct Startup {
    /// A shell command that is running already in every new sandbox
    #[arg(long, value_name = "CMD")]
    start: Option<String>,
    /// A shell command that succeeds once that one is up
    #[arg(long, value_name = "CMD")]
    ready: Option<String>,
    #[command(flatten)]
    sizes: Sizes,
}

impl From<Startup> for NewBuild {
    fn from(Startup { start, ready, sizes }: Startup) -> Self {
        Self {
            start,
            ready,
            cpus: sizes.cpus,
            memory_bytes: sizes.memory,
            disk_bytes: sizes.disk,
            ..Self::default()
        }
    }
}

fn to_stderr(line: &str) -> Result<()> {
    eprintln!("{line}");
    Ok(())
}

/// Prints the template's name once it is built. Ctrl+C cancels the build.
pub(crate) async fn run(client: &Client, wanted: NewBuild) -> Result<()> {
    let build: Build = client.post(&["builds"]).json(&wanted).fetch().await?;
    tokio::select! {
        ended = follow(client, &build.id, to_stderr) => ended.and_then(|()| print::line(wanted.name)),
        _ = tokio::signal::ctrl_c() => {
            client.delete(&["builds", &build.id]).call().await?;
            bail!("the build was cancelled")
        }
    }
}

/// Fails if the build does.
pub(crate) async fn follow(client: &Client, id: &str, show: impl Fn(&str) -> Result<()>) -> Result<()> {
    let mut lines = client::lines(client.get(&["builds", id, "log"]).call().await?);
    loop {
        match lines.try_next().await?.context("the connection to the server was lost")? {
            BuildLine::Log { text, .. } => show(&print::harmless_lines(&text))?,
            BuildLine::Ended(Build { error: Some(error), .. }) => bail!("the build failed: {error}"),
            BuildLine::Ended(_) => return Ok(()),
        }
    }
}

/// For the built-in templates that a create has to wait for. One that another needs has begun after it.
pub(crate) async fn follow_first_use(client: &Client) -> Result<()> {
    let all: Vec<Build> = client.get(&["builds"]).fetch().await?;
    for build in all.iter().filter(|build| build.state == "building" && is_built_in(&build.name)) {
        eprintln!("Building {} for its first use", build.name);
        follow(client, &build.id, to_stderr).await?;
    }
    Ok(())
}
