//! One sandbox through one case.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use crate::fixture::{self, CREDENTIAL, EFFECT, FINISHED, UPLOAD};
use crate::provider::{End, Provider, Ran, Script};
use crate::{Case, Drill, shell};

#[derive(Debug, Default, Clone, Serialize)]
pub(crate) struct Outcome {
    pub(crate) sandbox: Option<String>,
    pub(crate) failure: Option<String>,
    /// Each from the start of the request to resume or connect.
    pub(crate) api_reply_ms: Option<f64>,
    pub(crate) runtime_ready_ms: Option<f64>,
    /// Without the time that looking for evidence takes.
    pub(crate) task_complete_ms: Option<f64>,
    pub(crate) files_intact: Option<bool>,
    pub(crate) memory_kept: Option<bool>,
    pub(crate) progress: Option<u32>,
    pub(crate) effects: Option<usize>,
    /// Whether the provider has said that it could not tell if the tool had run.
    pub(crate) outcome_unknown: bool,
    /// From the request to create the sandbox to the answer to its removal.
    pub(crate) lifetime_seconds: f64,
    pub(crate) cost: Option<f64>,
}

impl Outcome {
    pub(crate) fn failed(error: &anyhow::Error) -> Self {
        Self { failure: Some(format!("{error:#}")), ..Self::default() }
    }
}

pub(crate) struct Trial<'a, P> {
    drill: &'a Drill<P>,
    id: String,
    case: Case,
    hashes: BTreeSet<String>,
    token: String,
    credential: String,
    effects: BTreeSet<String>,
    outcome: Outcome,
    pub(crate) paused: Duration,
}

impl<'a, P: Provider> Trial<'a, P> {
    /// Up to and including the failure, unless that is the host's.
    pub(crate) async fn prepare(drill: &'a Drill<P>, id: String, case: Case) -> Result<Self> {
        let (hashes, token, credential, effects, outcome, paused) = Default::default();
        let mut trial = Self { drill, id, case, hashes, token, credential, effects, outcome, paused };
        trial.set_up().await.context("cannot set the sandbox up")?;
        trial.interrupt().await.context("cannot interrupt the work")?;
        Ok(trial)
    }

    async fn run(&mut self, script: Script) -> Result<Ran> {
        let ran = self.drill.patiently(self.drill.provider.run(&self.id, &script)).await?;
        self.effects.extend(ran.text().lines().filter(|line| line.starts_with(EFFECT)).map(String::from));
        Ok(ran)
    }

    async fn output(&mut self, script: Script) -> Result<String> {
        self.run(script).await?.success()
    }

    async fn new_credential(&self) -> Result<String> {
        let Some(command) = &self.drill.fixture.credential_command else { return Ok(fixture::random()) };
        let credential = self
            .drill
            .patiently(shell::run_here(command, &[]))
            .await
            .context("the credential command failed")?;
        Some(credential).filter(|text| !text.is_empty()).context("the credential command printed nothing")
    }

    async fn hand_over(&self, credential: &str) -> Result<()> {
        let upload = self.drill.provider.upload(&self.id, CREDENTIAL, credential.as_bytes());
        self.drill.patiently(upload).await.context("cannot hand over a credential")
    }

    async fn read_hashes(&mut self) -> Result<BTreeSet<String>> {
        Ok(self.output(fixture::hashes()).await?.lines().map(String::from).collect())
    }

    async fn set_up(&mut self) -> Result<()> {
        let Drill { provider, fixture, .. } = self.drill;
        if let Some(archive) = &fixture.archive {
            self.drill.patiently(provider.upload(&self.id, UPLOAD, archive)).await?;
        }
        self.credential = self.new_credential().await?;
        self.hand_over(&self.credential).await?;
        self.output(fixture.build()).await?;
        self.hashes = self.read_hashes().await?;
        self.token = self.output(fixture::hold_token()).await?;
        self.output(fixture::first_steps()).await.map(drop)
    }

    async fn interrupt(&mut self) -> Result<()> {
        let (drill, id) = (self.drill, self.id.clone());
        let hang_up_at = match self.case {
            Case::Pause | Case::Timeout => None,
            Case::Receipt => Some(FINISHED),
            Case::Reconnect | Case::Killed | Case::HostLoss => Some(EFFECT),
        };
        if hang_up_at != Some(EFFECT) {
            self.output(fixture::open_gate()).await?;
        }
        let ran = self
            .run(Script { hang_up_at, ..fixture::tool() })
            .await
            .context("the tool's output has to come as it is written")?;
        if ran.end != End::HungUp {
            ran.success()?;
        }
        match self.case {
            Case::Pause | Case::Receipt => {
                drill.patiently(drill.provider.pause(&id, self.case == Case::Pause)).await?
            }
            Case::Timeout => drill.patiently(drill.provider.time_out(&id)).await?,
            Case::Killed => return self.output(fixture::kill_tool()).await.map(drop),
            Case::Reconnect | Case::HostLoss => return Ok(()),
        }
        tokio::time::sleep(drill.idle).await;
        self.paused = drill.idle;
        Ok(())
    }

    pub(crate) async fn recover(mut self) -> Outcome {
        let failure = self.carry_on().await.err().map(|error| format!("{error:#}"));
        Outcome { sandbox: Some(self.id), failure, ..self.outcome }
    }

    async fn carry_on(&mut self) -> Result<()> {
        let began = Instant::now();
        let since = |began: Instant| Some(1000.0 * began.elapsed().as_secs_f64());
        self.drill
            .persistently(|| self.drill.provider.resume(&self.id))
            .await
            .context("cannot resume the sandbox")?;
        self.outcome.api_reply_ms = since(began);
        self.output(Script::new("true")).await.context("cannot run a command")?;
        self.outcome.runtime_ready_ms = since(began);
        let mut retry = None;
        if !matches!(self.case, Case::Pause | Case::Timeout) {
            self.output(fixture::open_gate()).await.context("the work's directory is gone")?;
            let ran = retry.insert(self.run(fixture::tool()).await.context("cannot retry the tool")?);
            self.outcome.outcome_unknown = ran.end == End::Unknown;
        }

        let looking = Instant::now();
        let progress = self.examine(retry).await?;
        let began = began + looking.elapsed();
        let credential = self.new_credential().await?;
        self.hand_over(&credential).await?;
        let proof = self.output(self.drill.fixture.next_step()).await.context("the next step failed")?;
        ensure!(
            proof.starts_with(&fixture::proof(&credential, progress + 1)),
            "the next step did not get its new credential"
        );
        self.outcome.task_complete_ms = since(began);
        Ok(())
    }

    /// Returns the task's progress.
    async fn examine(&mut self, retry: Option<Ran>) -> Result<u32> {
        let hashes = self.read_hashes().await.context("cannot read the files")?;
        let state = self.output(fixture::state()).await.context("the task's progress is lost")?;
        self.hand_over(self.credential.lines().max_by_key(|line| line.len()).unwrap_or_default()).await?;
        let leaks = self.output(fixture::find_credential()).await?;
        let progress =
            state.lines().next().and_then(|line| line.parse().ok()).context("the task's progress is lost")?;
        let memory_kept = state.lines().any(|line| line.strip_prefix("token ") == Some(&self.token));
        let changed: BTreeSet<_> = hashes
            .symmetric_difference(&self.hashes)
            .filter_map(|line| line.split_once("  "))
            .map(|it| it.1)
            .collect();
        let outcome = &mut self.outcome;
        (outcome.files_intact, outcome.memory_kept) = (Some(changed.is_empty()), Some(memory_kept));
        (outcome.progress, outcome.effects) = (Some(progress), Some(self.effects.len()));

        let misreport = |retry: Ran| match (self.case, &retry.end) {
            (Case::Reconnect, End::Unknown) => Some("the running tool could not be found again".into()),
            (_, End::Unknown) => None,
            (_, End::Code(0)) if progress < 3 => {
                Some("the retry succeeded, though the tool's work is not there".into())
            }
            (_, End::Code(0)) => {
                (!retry.text().ends_with(FINISHED)).then(|| "the retry lacks the tool's output".into())
            }
            (Case::Killed, _) if retry.text().starts_with(EFFECT) => None,
            _ => retry.success().err().map(|error| format!("the retry failed: {error}")),
        };
        let (expected, needs_memory) = match self.case {
            Case::Pause | Case::Timeout | Case::Reconnect => (3..=3, true),
            Case::Killed => (2..=2, true),
            Case::Receipt => (3..=3, false),
            // If only the server died, the tool goes on.
            Case::HostLoss => (2..=3, false),
        };
        let faults = [
            changed
                .first()
                .map(|first| format!("files were lost or changed: {first} and {} more", changed.len() - 1)),
            (needs_memory && !memory_kept).then(|| "the token in memory was lost".into()),
            (self.effects.len() != 1).then(|| format!("the effect happened {} times", self.effects.len())),
            (!expected.contains(&progress))
                .then(|| format!("the task is at step {progress}, and not {}", expected.end())),
            retry.and_then(misreport),
            leaks.lines().next().map(|file| format!("the old credential is in {file}")),
        ];
        match faults.into_iter().flatten().collect::<Vec<_>>().join("; ") {
            faults if faults.is_empty() => Ok(progress),
            faults => bail!(faults),
        }
    }
}
