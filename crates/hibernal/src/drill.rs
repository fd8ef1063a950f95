//! The command line of the drill, and its report as a table.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use futures_util::future::select_all;
use hibernal_cost::Workload;
use hibernal_drill::{
    Budgets, Case, CaseReport, Commands, Drill, E2b, Fixture, OpenSandbox, Provider, Report, Spread, Tariff,
};
use hibernal_engine::model::Size;
use hibernal_engine::parse_duration;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};

use crate::client::{self, Client, Location};
use crate::cost::flags::{amount, bytes};
use crate::cost::rates;
use crate::print::{self, Format, harmless_lines, money, words};

/// It is held in memory, and sent to every sandbox.
const MAX_FIXTURE: u64 = 512 << 20;
/// A cache above this gets a larger disk than Hibernal's default.
const USUAL_CACHE: u64 = 4 << 30;
const HOSTED: &str = "A provider with E2B's or OpenSandbox's API";
const OWN: &str = "Another provider's commands (for sh -c, with the sandbox's id in $ID)";

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// How often each case is tried
    #[arg(long, default_value = "50", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    runs: u32,
    #[arg(long, default_value = "4", value_parser = clap::value_parser!(u32).range(1..=1000))]
    concurrency: u32,
    /// Only this case; may be repeated [default: all that can be tried]
    #[arg(long, value_delimiter = ',')]
    case: Vec<Choice>,
    /// How long a sandbox stays paused
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = parse_duration)]
    idle: Duration,
    /// Of the dependency cache in each sandbox
    #[arg(long, value_name = "SIZE", default_value = "4MiB")]
    disk_size: Size,
    /// Kills the server or its host and brings it back, which adds the case of host loss
    #[arg(long, value_name = "COMMAND")]
    crash_command: Option<String>,
    /// The longest that any one step may take
    #[arg(long, value_name = "DURATION", default_value = "5min", value_parser = parse_duration)]
    patience: Duration,
    /// Fail if the 95th percentile to the reply to a resume is longer
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    budget_reply: Option<Duration>,
    /// The same, to the end of the first command
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    budget_ready: Option<Duration>,
    /// The same, to the end of the task's next step
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    budget_task: Option<Duration>,
    #[command(flatten)]
    format: Format,

    /// A rate card, by which each successful task is priced
    #[arg(long, value_name = "FILE", help_heading = "Cost")]
    rates: Option<PathBuf>,
    /// Fail if a successful task costs more, in the card's currency
    #[arg(long, value_name = "PRICE", value_parser = amount, help_heading = "Cost", requires = "rates")]
    #[arg(allow_negative_numbers = true)]
    budget_cost: Option<f64>,
    /// The vCPUs that the provider bills a sandbox for
    #[arg(long, value_name = "COUNT", value_parser = amount, default_value = "2", help_heading = "Cost", requires = "rates")]
    billed_cpus: f64,
    /// The same for memory
    #[arg(long, value_name = "SIZE", value_parser = bytes, default_value = "1GiB", help_heading = "Cost", requires = "rates")]
    billed_memory: f64,
    /// The same for disk [default: --disk-size]
    #[arg(long, value_name = "SIZE", value_parser = bytes, help_heading = "Cost", requires = "rates")]
    billed_disk: Option<f64>,

    /// A directory to work on, in place of the built-in repository
    #[arg(long, value_name = "DIR", help_heading = "Your own work")]
    fixture: Option<PathBuf>,
    /// Run in it once, in the sandbox, with $DRILL_CREDENTIAL
    #[arg(long, value_name = "COMMAND", help_heading = "Your own work")]
    setup: Option<String>,
    /// Run in it after each recovery, with a fresh $DRILL_CREDENTIAL
    #[arg(long, value_name = "COMMAND", help_heading = "Your own work")]
    step: Option<String>,
    /// Prints a fresh credential, on this machine
    #[arg(long, value_name = "COMMAND", help_heading = "Your own work")]
    credential_command: Option<String>,

    #[arg(long, default_value = "e2b", help_heading = HOSTED, conflicts_with = "create_command")]
    api: Api,
    /// Its API, whose key is read from E2B_API_KEY or OPEN_SANDBOX_API_KEY [default: this Hibernal]
    #[arg(long, help_heading = HOSTED, conflicts_with = "create_command")]
    url: Option<reqwest::Url>,
    /// For E2B, where its sandboxes are reached [default: as E2B's SDKs derive it, or for plain HTTP at --url]
    #[arg(long, value_name = "URL", help_heading = HOSTED, requires = "url")]
    sandbox_url: Option<reqwest::Url>,
    /// Or for OpenSandbox an image. It needs git, unless there is a --fixture
    #[arg(long, default_value = "base", help_heading = HOSTED)]
    template: String,

    /// Prints a new sandbox's id
    #[arg(long, value_name = "COMMAND", help_heading = OWN)]
    #[arg(requires_all = ["run_command", "pause_command", "resume_command", "remove_command"])]
    create_command: Option<String>,
    /// Runs the shell script on its input; $OP is a key with which it must run at most once, or empty
    #[arg(long, value_name = "COMMAND", help_heading = OWN, requires = "create_command")]
    run_command: Option<String>,
    /// $MEMORY is "no" where the processes should be dropped
    #[arg(long, value_name = "COMMAND", help_heading = OWN, requires = "create_command")]
    pause_command: Option<String>,
    /// It is also run for a sandbox that is not paused
    #[arg(long, value_name = "COMMAND", help_heading = OWN, requires = "create_command")]
    resume_command: Option<String>,
    #[arg(long, value_name = "COMMAND", help_heading = OWN, requires = "create_command")]
    remove_command: Option<String>,
    /// Returns once the sandbox's timeout has paused it, which adds that case
    #[arg(long, value_name = "COMMAND", help_heading = OWN, requires = "create_command")]
    timeout_command: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Api {
    E2b,
    Opensandbox,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Choice {
    Pause,
    Timeout,
    Reconnect,
    Killed,
    Receipt,
    HostLoss,
}

impl Options {
    pub(crate) async fn run(self, location: &Location) -> Result<()> {
        let text = |command: &Option<String>| command.clone().unwrap_or_default();
        match &self.create_command {
            Some(create) => {
                let commands = Commands {
                    create: create.clone(),
                    run: text(&self.run_command),
                    pause: text(&self.pause_command),
                    resume: text(&self.resume_command),
                    remove: text(&self.remove_command),
                    time_out: self.timeout_command.clone(),
                };
                self.drill(commands).await
            }
            None if self.api == Api::Opensandbox => self.drill(self.opensandbox(location)?).await,
            None => self.drill(self.e2b(location)?).await,
        }
    }

    /// `variable` holds the key of another provider.
    fn client(&self, location: &Location, variable: &str) -> Result<Client> {
        let Some(url) = &self.url else { return Client::new(location) };
        ensure!(url.scheme().starts_with("http"), "--url must start with http:// or https://");
        let key = client::variable(variable).with_context(|| format!("set {variable} to a key of {url}"))?;
        let http = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).build()?;
        Ok(Client { http, url: plain(url), key })
    }

    fn metadata(&self) -> HashMap<String, String> {
        let disk = (self.disk_size.0 > USUAL_CACHE).then(|| self.disk_size.0.saturating_add(USUAL_CACHE));
        disk.map(|size| ("hibernal.disk".into(), format!("{size}B"))).into_iter().collect()
    }

    fn opensandbox(&self, location: &Location) -> Result<OpenSandbox> {
        ensure!(self.sandbox_url.is_none(), "--sandbox-url is for E2B's API");
        let Client { http, url, key } = self.client(location, "OPEN_SANDBOX_API_KEY")?;
        Ok(OpenSandbox {
            url: url.trim_end_matches("/v1").into(),
            image: self.template.clone(),
            metadata: self.metadata(),
            idle: self.idle,
            is_hibernal: self.url.is_none(),
            state: Default::default(),
            http,
            key,
        })
    }

    fn e2b(&self, location: &Location) -> Result<E2b> {
        let Client { http, url: api_url, key } = self.client(location, "E2B_API_KEY")?;
        let is_one_port = self.url.as_ref().is_none_or(|url| url.scheme() == "http");
        Ok(E2b {
            sandbox_url: self.sandbox_url.as_ref().map(plain).or(is_one_port.then(|| api_url.clone())),
            domain: self
                .url
                .as_ref()
                .and_then(|url| url.host_str())
                .unwrap_or_default()
                .trim_start_matches("api.")
                .into(),
            template: self.template.clone(),
            metadata: self.metadata(),
            purges: self.url.is_none(),
            state: Default::default(),
            http,
            api_url,
            key,
        })
    }

    fn cases(&self) -> Result<Vec<Case>> {
        let for_timeout = match (self.api, &self.create_command, &self.timeout_command) {
            (Api::Opensandbox, ..) => Some("an API in which a timeout pauses"),
            (_, Some(_), None) => Some("--timeout-command"),
            _ => None,
        };
        let all = [
            (Choice::Pause, Case::Pause, None),
            (Choice::Timeout, Case::Timeout, for_timeout),
            (Choice::Reconnect, Case::Reconnect, None),
            (Choice::Killed, Case::Killed, None),
            (Choice::Receipt, Case::Receipt, None),
            (Choice::HostLoss, Case::HostLoss, self.crash_command.is_none().then_some("--crash-command")),
        ];
        let mut cases = Vec::new();
        for (_, case, lacks) in
            all.into_iter().filter(|(choice, ..)| self.case.is_empty() || self.case.contains(choice))
        {
            match lacks.map(|flag| format!("the case \"{}\" needs {flag}", words(&case))) {
                Some(reason) if self.case.is_empty() => eprintln!("Not tried: {reason}"),
                Some(reason) => anyhow::bail!(reason),
                None => cases.push(case),
            }
        }
        Ok(cases)
    }

    async fn drill(&self, provider: impl Provider) -> Result<()> {
        let sandbox = Workload {
            cpus: self.billed_cpus,
            memory_bytes: self.billed_memory,
            disk_bytes: self.billed_disk.unwrap_or(self.disk_size.0 as f64),
            ..Workload::default()
        };
        let drill = Drill {
            provider,
            fixture: Fixture {
                archive: self.fixture.as_deref().map(pack).transpose()?,
                setup: self.setup.clone(),
                step: self.step.clone(),
                cache_bytes: self.disk_size.0,
                credential_command: self.credential_command.clone(),
            },
            cases: self.cases()?,
            runs: self.runs as usize,
            concurrency: self.concurrency as usize,
            idle: self.idle,
            patience: self.patience,
            crash_command: self.crash_command.clone(),
            budgets: Budgets {
                api_reply: self.budget_reply,
                runtime_ready: self.budget_ready,
                task_complete: self.budget_task,
                cost: self.budget_cost,
            },
            tariff: self.rates.as_deref().map(rates::read).transpose()?.map(|card| Tariff { card, sandbox }),
            cancelled: Default::default(),
            sandboxes: Default::default(),
            has_crashed: Default::default(),
        };
        let total = (drill.cases.len() * drill.runs) as u64;
        let bar = ProgressBar::new(total).with_finish(ProgressFinish::AndClear);
        bar.set_style(ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}, {eta} left")?);
        let progress = |case, failure: Option<&str>| {
            bar.inc(1);
            bar.set_message(words(&case));
            failure.inspect(|failure| {
                bar.suspend(|| eprintln!("{}: {}", words(&case), harmless_lines(failure)))
            });
            if bar.is_hidden() && bar.position().is_multiple_of(10) {
                eprintln!("{} of {total} trials done", bar.position());
            }
        };
        let mut stops = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()]
            .map(signal)
            .into_iter()
            .collect::<Result<Vec<_>, _>>()?;
        let stop = async {
            let mut stop =
                async || drop(select_all(stops.iter_mut().map(|stop| Box::pin(stop.recv()))).await);
            stop().await;
            bar.suspend(|| eprintln!("Stopping, and removing the drill's sandboxes"));
            drill.cancelled.cancel();
            stop().await;
        };
        let report = tokio::select! {
            report = drill.run(progress) => report,
            () = stop => anyhow::bail!("stopped again, before these were removed: {}", drill.made().join(" ")),
        };
        bar.finish_and_clear();
        self.show(&report)
    }

    fn show(&self, report: &Report) -> Result<()> {
        let spread =
            |it: Option<Spread>| it.map_or("-".into(), |it| format!("{:.1} / {:.1}", it.median, it.p95));
        let row = |it: &CaseReport| {
            let counts = [
                format!("{} of {}", it.passed, report.runs),
                it.failed.to_string(),
                it.outcome_unknown.to_string(),
                it.memory_kept.to_string(),
            ];
            let times = [it.api_reply_ms, it.runtime_ready_ms, it.task_complete_ms].map(spread);
            let cost = report.currency.iter().map(|_| it.cost_per_successful_task.map_or("-".into(), money));
            [words(&it.case)].into_iter().chain(counts).chain(cost).chain(times).collect()
        };
        let cost = report.currency.as_ref().map(|currency| format!("{currency} A TASK"));
        let mut heading = vec![
            "CASE",
            "PASSED",
            "FAILED",
            "UNKNOWN",
            "MEMORY KEPT",
            "API REPLY",
            "RUNTIME READY",
            "TASK COMPLETE (ms, median / p95)",
        ];
        heading.splice(5..5, cost.as_deref());
        self.format.show(report, &heading, |report| report.cases.iter().map(row).collect())?;
        if let Some(cost) = report.conditions.cost.filter(|_| !self.format.json) {
            let [recovery, speed, cost] = [report.conditions.recovery, report.conditions.speed, cost]
                .map(|holds| if holds { "passed" } else { "failed" });
            print::line(format_args!("\nRecovery {recovery}, speed {speed}, cost {cost}"))?;
        }
        let faults = report.cases.iter().flat_map(|it| {
            let failures =
                it.failures.iter().map(|(failure, count)| format!("{failure} ({count} of {})", report.runs));
            failures.chain(it.over_budget.clone()).map(|fault| format!("\n  {}: {fault}", words(&it.case)))
        });
        let faults: String =
            faults.chain(report.left_behind.iter().map(|it| format!("\n  cannot remove {it}"))).collect();
        ensure!(
            report.passed,
            "the drill {}{faults}",
            if faults.is_empty() { "was stopped" } else { "failed:" }
        );
        Ok(())
    }
}

fn plain(url: &reqwest::Url) -> String {
    url.as_str().trim_end_matches('/').into()
}

fn pack(directory: &Path) -> Result<Vec<u8>> {
    let failed = || format!("cannot read the directory {}", directory.display());
    let mut size = 0;
    for entry in walkdir::WalkDir::new(directory) {
        size += 1024 + entry.and_then(|entry| entry.metadata()).with_context(failed)?.len();
        ensure!(size <= MAX_FIXTURE, "a fixture has at most {}; fetch more with --setup", Size(MAX_FIXTURE));
    }
    let mut archive = tar::Builder::new(Vec::new());
    archive.follow_symlinks(false);
    archive.append_dir_all(".", directory).and_then(|()| archive.into_inner()).with_context(failed)
}
