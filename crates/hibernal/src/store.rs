//! Commands about the store as a whole.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Subcommand;
use futures_util::TryStreamExt;
use hibernal_api::wire::{Collected, Damaged, Recover, Recovered, RecoveredSandbox, Verified, Verify, Work};
use hibernal_engine::model::Size;
use indicatif::{ProgressBar, ProgressFinish};
use reqwest::RequestBuilder;
use serde::de::DeserializeOwned;

use crate::client::{Call, Client, lines};
use crate::inspect::{command_line, with_memory};
use crate::print::{Format, time};
use crate::transfer::byte_bar;

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Take over all that the server's store holds; the server that had it can no longer save
    Recover {
        /// Restore everything and throw it away, without writing to the store or fencing anyone
        #[arg(long)]
        rehearse: bool,
        /// Fetch every sandbox now, and not on first use
        #[arg(long, conflicts_with = "rehearse")]
        prefetch: bool,
        /// The lost server's master.key, without which an encrypted store cannot be read, and any other gives no tokens, variables or secrets
        #[arg(long, value_name = "FILE")]
        master_key: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Read every save back from the store, and check it
    Verify {
        /// Save afresh what the pool still has, and delete the damaged saves that a good one has replaced
        #[arg(long)]
        repair: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Thin history and delete what no save needs, as the server also does by itself
    Gc(Format),
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let act = |verb| client.post(&["store", verb]);
        match self {
            Self::Recover { rehearse, prefetch, master_key, format } => {
                let master_key = master_key.as_deref().map(read_key).transpose()?;
                let request = act("recover").json(&Recover { rehearse, prefetch, master_key });
                show_recovered(&follow(request, byte_bar(Some(0))?).await?, rehearse, format)
            }
            Self::Verify { repair, format } => {
                let report: Verified =
                    follow(act("verify").json(&Verify { repair }), byte_bar(None)?).await?;
                format.show(&report, &[], |report| report.damaged.iter().flat_map(damage_rows).collect())?;
                let left: usize =
                    report.damaged.iter().filter(|it| !it.repaired).map(|it| it.saves.len()).sum();
                let advice = if repair {
                    "roll back to an intact one, or remove it"
                } else {
                    "--repair mends what it can"
                };
                ensure!(left == 0, "{left} of {} saves are damaged; {advice}", report.saves);
                eprintln!(
                    "Read {} saves; {}",
                    report.saves,
                    if report.damaged.is_empty() { "all are intact" } else { "repaired" }
                );
                Ok(())
            }
            Self::Gc(format) => {
                let report =
                    follow(act("gc"), ProgressBar::new(0).with_finish(ProgressFinish::AndClear)).await?;
                format.show_facts(&report, |report: &Collected| {
                    let size = |bytes| Some(Size(bytes).to_string());
                    vec![
                        (
                            "saves",
                            Some(format!("{} kept, {} thinned", report.saves_kept, report.saves_thinned)),
                        ),
                        ("in use", size(report.in_use_bytes)),
                        ("moved", size(report.moved_bytes)),
                        ("deleted", size(report.deleted_bytes)),
                        ("to go after the grace period", size(report.condemned_bytes)),
                    ]
                })
            }
        }
    }
}

fn read_key(path: &Path) -> Result<String> {
    let text = std::fs::File::open(path).and_then(|file| std::io::read_to_string(file.take(4096)));
    text.with_context(|| format!("cannot read {} as UTF-8 text", path.display()))
}

async fn follow<R: DeserializeOwned>(request: RequestBuilder, bar: ProgressBar) -> Result<R> {
    let mut answer = lines(request.call().await?);
    while let Some(line) = answer.try_next().await? {
        match line {
            Work::Progress { done, total } => {
                bar.set_length(total);
                bar.set_position(done);
            }
            Work::Done { report } => return Ok(report),
        }
    }
    bail!("the connection to the server was lost")
}

fn show_recovered(report: &Recovered, is_rehearsal: bool, format: Format) -> Result<()> {
    let row = |RecoveredSandbox { id, name, save }: &RecoveredSandbox| {
        let running: Vec<_> = save.commands.iter().map(|command| command_line(&command.argv)).collect();
        vec![
            id.clone(),
            name.clone().unwrap_or_else(|| "-".into()),
            time(save.at),
            with_memory(save).into(),
            running.join(", "),
        ]
    };
    format.show(report, &["ID", "NAME", "SAVED", "STATE", "WAS RUNNING"], |report| {
        report.sandboxes.iter().map(row).collect()
    })?;
    let verb = if is_rehearsal { "Could recover" } else { "Recovered" };
    eprintln!(
        "{verb}: sandboxes {}, snapshots {}, templates {}, volumes {}",
        report.sandboxes.len(),
        report.snapshots,
        report.templates,
        report.volumes
    );
    if !report.has_master_key {
        eprintln!(
            "This server lacks the old master key, so tokens are new and variables and secrets are missing until master.key is that key"
        );
    }
    ensure!(report.problems.is_empty(), report.problems.join("\nhibernal: "));
    Ok(())
}

/// One for each problem, however many saves have it.
fn damage_rows(found: &Damaged) -> Vec<Vec<String>> {
    let outlook = match &found.newest_intact {
        _ if found.repaired => "repaired".into(),
        Some(save) => format!("newest intact: {} of {}", save.id, time(save.at)),
        None => "no save is intact".into(),
    };
    let row = |saves: &[hibernal_api::wire::DamagedSave]| {
        let more = if saves.len() > 1 { format!(" and {} before", saves.len() - 1) } else { String::new() };
        vec![
            format!("{} {}", found.kind, found.id),
            format!("{}{more}", saves[0].id),
            saves[0].problem.clone(),
            outlook.clone(),
        ]
    };
    found.saves.chunk_by(|one, other| one.problem == other.problem).map(row).collect()
}
