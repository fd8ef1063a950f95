//! Commands about one sandbox's saves, and its files as a tar.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use futures_util::{StreamExt, TryStreamExt};
use hibernal_api::wire::{Import, Sandbox, Save, Seconds};
use hibernal_engine::model::Size;
use reqwest::Body;

use crate::client::{Call, Client};
use crate::lifecycle::seconds;
use crate::print::{self, Format};
use crate::transfer::{self, Data};

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Return when all that a sandbox has written is in the store, and print the save's id; works inside one too
    Save { id: String },
    /// The same without a store too, and for what it has written to buckets; works inside one too
    Flush { id: String },
    /// List a sandbox's saves, newest first
    History {
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// Write a sandbox's files to a tar, with a manifest and checksums
    Export {
        id: String,
        /// Or "-" for standard output
        file: PathBuf,
        /// Only this file or directory; may be repeated [default: the whole root]
        #[arg(long)]
        path: Vec<String>,
        /// A snapshot, a save or a time [default: now]
        #[arg(long, value_name = "POINT")]
        from: Option<String>,
    },
    /// Create a sandbox from an export or any other tar, and print its id
    Import {
        /// Plain, gzip, xz or zstd
        file: PathBuf,
        #[arg(long)]
        name: Option<String>,
        /// What the files are laid over, unless they are a whole root [default: base]
        #[arg(long, short)]
        template: Option<String>,
        /// Put a plain tar's files in this directory, and give them its owner [default: where their paths say]
        #[arg(long, value_name = "DIR")]
        into: Option<PathBuf>,
        /// Take a plain tar as the whole root directory
        #[arg(long, conflicts_with_all = ["template", "into"])]
        root: bool,
        #[arg(long, value_name = "SIZE")]
        disk: Option<Size>,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Saving {
    /// How often the sandbox is saved while it writes
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    pub(crate) save_interval: Option<Seconds>,
    /// Hold the sandbox while its oldest unsaved write is older than this, or "off"
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    pub(crate) max_lag: Option<Seconds>,
    /// Keep this file or directory out of saves and exports; may be repeated
    #[arg(long, value_name = "PATH")]
    pub(crate) leave_out: Vec<PathBuf>,
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Save { id } => print::line(
                print::patiently("Saving", client.post(&["sandboxes", &id, "saves"]).fetch::<Save>())
                    .await?
                    .id,
            ),
            Self::Flush { id } => {
                print::patiently("Flushing", client.post(&["sandboxes", &id, "flush"]).call()).await.map(drop)
            }
            Self::History { id, format } => {
                show_history(&client.get(&["sandboxes", &id, "saves"]).fetch().await?, format)
            }
            Self::Export { id, file, path, from } => {
                let query: Vec<_> = path
                    .into_iter()
                    .map(|path| ("path", path))
                    .chain(from.map(|from| ("from", from)))
                    .collect();
                let fetch = async {
                    let request = client.get(&["sandboxes", &id, "export"]).query(&query).call();
                    let data = client.showing_download(&id, request).await?.bytes_stream();
                    transfer::with_progress(data.map_err(std::io::Error::other).boxed(), None)
                };
                export(fetch, &file).await
            }
            Self::Import { file, name, template, into, root, disk } => {
                let found = file.metadata().with_context(|| format!("cannot read {}", file.display()))?;
                ensure!(
                    !found.is_dir(),
                    "{} is a directory; pack it with tar, or use \"hibernal cp\"",
                    file.display()
                );
                let data = transfer::with_progress(
                    transfer::file(&file).await?,
                    found.is_file().then_some(found.len()),
                )?;
                let request =
                    client.post(&["imports"]).query(&Import { name, template, into, root, disk_bytes: disk });
                print::line(request.body(Body::wrap_stream(data)).fetch::<Sandbox>().await?.id)
            }
        }
    }
}

pub(crate) fn show_history(saves: &Vec<Save>, format: Format) -> Result<()> {
    let row = |save: &Save| vec![save.id.clone(), format!("{:.3}", save.at)];
    format.show(saves, &["SAVE", "TIME"], |all| all.iter().map(row).collect())
}

/// A file is replaced only by a whole export.
async fn export(fetch: impl Future<Output = Result<Data>>, file: &Path) -> Result<()> {
    let copy = async |to: &mut dyn Write| {
        let mut data = fetch.await?;
        while let Some(chunk) = data.try_next().await.context("the export was cut short")? {
            to.write_all(&chunk)?;
        }
        Ok(to.flush()?)
    };
    let failed = || format!("cannot write {}", file.display());
    match file.metadata() {
        _ if file == Path::new("-") => copy(&mut std::io::stdout()).await,
        Ok(found) if !found.is_file() => copy(&mut std::fs::File::create(file).with_context(failed)?).await,
        _ => {
            let mut draft = tempfile::NamedTempFile::new_in(std::path::absolute(file)?.with_file_name(""))
                .with_context(failed)?;
            copy(&mut draft).await?;
            draft.as_file().sync_all().with_context(failed)?;
            draft.persist(file).map(drop).with_context(failed)
        }
    }
}
