//! A provider that is reached through the user's own commands.

use std::process::Stdio;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use crate::provider::{End, Provider, Ran, Script, quoted};

/// The exit code by which `run` says that an earlier try may have run, as `hibernal exec` does.
const UNKNOWN: i32 = 123;

/// Each is for `sh -c`, and gets the sandbox's id as `$ID`.
#[derive(Debug)]
pub struct Commands {
    /// Prints the id on its last line.
    pub create: String,
    /// Runs the script on its standard input. `$OP` is the key, or empty.
    pub run: String,
    /// `$MEMORY` is `no` where the processes should be dropped.
    pub pause: String,
    pub resume: String,
    pub remove: String,
    pub time_out: Option<String>,
}

async fn converse(command: &str, variables: &[(&str, &str)], script: &Script) -> Result<Ran> {
    let mut child = Command::new("sh");
    child.args(["-c", command]).envs(variables.iter().copied()).kill_on_drop(true);
    // In a group of its own, a Ctrl-C does not reach it, so a create ends and its sandbox can be removed.
    let mut child =
        child.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let mut group = Group(child.id().and_then(|pid| rustix::process::Pid::from_raw(pid as i32)));
    let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
    let ((mut stdin, mut stdout), mut stderr) = pipes.context("the command has no pipes")?;
    let (mut ran, mut complaint) = (Ran::default(), Vec::new());
    let side = async {
        // A command need not read its input.
        let feed = async move { drop(stdin.write_all(script.text.as_bytes()).await) };
        drop(tokio::join!(feed, stderr.read_to_end(&mut complaint)));
        std::future::pending().await
    };
    let main = async {
        let mut is_open = true;
        while !script.has_seen_enough(&ran) {
            // What it leaves in the background, such as a server, may keep the pipes open.
            tokio::select! {
                biased;
                count = stdout.read_buf(&mut ran.stdout), if is_open => is_open = count? > 0,
                status = child.wait() => return status.map(|status| End::Code(status.code().unwrap_or(-1))),
            }
        }
        Ok(End::HungUp)
    };
    let end = tokio::select! {
        biased;
        never = side => never,
        end = main => end?,
    };
    if end != End::HungUp {
        // What it has left in the background lives on, and may go on writing.
        group.0 = None;
        tokio::spawn(async move {
            let (mut one, mut other) = (tokio::io::sink(), tokio::io::sink());
            tokio::join!(tokio::io::copy(&mut stdout, &mut one), tokio::io::copy(&mut stderr, &mut other))
        });
    }
    Ok(Ran { stderr: complaint, end, ..ran })
}

/// Killed when dropped, as a client is that dies.
struct Group(Option<rustix::process::Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        // It fails only for a group that has ended.
        self.0.map(|group| rustix::process::kill_process_group(group, rustix::process::Signal::KILL));
    }
}

pub(crate) async fn run_here(command: &str, variables: &[(&str, &str)]) -> Result<String> {
    converse(command, variables, &Script::default()).await?.success()
}

impl Provider for Commands {
    async fn create(&self) -> Result<String> {
        run_here(&self.create, &[])
            .await?
            .lines()
            .last()
            .map(|id| id.trim().into())
            .context("the command printed no id")
    }

    async fn run(&self, id: &str, script: &Script) -> Result<Ran> {
        // The shell reads all of a group before it starts, and what it starts must not read the rest.
        let whole = Script { text: format!("{{\n{}\n}} </dev/null\n", script.text), ..script.clone() };
        let ran = converse(&self.run, &[("ID", id), ("OP", script.key.unwrap_or_default())], &whole).await?;
        Ok(if script.key.is_some() && ran.end == End::Code(UNKNOWN) {
            Ran { end: End::Unknown, ..ran }
        } else {
            ran
        })
    }

    async fn upload(&self, id: &str, path: &str, data: &[u8]) -> Result<()> {
        let script = format!("base64 -d >{} <<'.'\n{}\n.", quoted(path), BASE64_STANDARD.encode(data));
        self.run(id, &Script::new(script)).await?.success().map(drop)
    }

    async fn pause(&self, id: &str, keep_memory: bool) -> Result<()> {
        run_here(&self.pause, &[("ID", id), ("MEMORY", if keep_memory { "yes" } else { "no" })])
            .await
            .map(drop)
    }

    async fn time_out(&self, id: &str) -> Result<()> {
        run_here(self.time_out.as_ref().context("there is no --timeout-command")?, &[("ID", id)])
            .await
            .map(drop)
    }

    async fn resume(&self, id: &str) -> Result<()> {
        run_here(&self.resume, &[("ID", id)]).await.map(drop)
    }

    async fn remove(&self, id: &str) -> Result<()> {
        run_here(&self.remove, &[("ID", id)]).await.map(drop)
    }

    async fn strays(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}
