//! `hibernal template`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use hibernal_api::wire::Template;
use hibernal_engine::BASE_TEMPLATE;
use reqwest::Body;

use crate::client::{Call, Client};
use crate::print::{self, Format};
use crate::transfer;

const BASE_RECIPE: &str = include_str!("../../../templates/base.sh");
/// What is mounted below a root directory, such as its `/proc`, is not part of it.
const TAR_OPTIONS: [&str; 4] = ["--numeric-owner", "--one-file-system", "--xattrs", "--xattrs-include=*"];

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Make or replace a template, and print its name
    Import {
        name: String,
        /// A root directory, or a tar of one (plain, gzip, xz or zstd)
        source: PathBuf,
    },
    /// Build a built-in template with debootstrap, which needs root, and print its name
    Build {
        #[arg(value_parser = [BASE_TEMPLATE])]
        name: String,
    },
    /// List templates
    Ls(Format),
    /// Remove a template; sandboxes that use it keep working
    Rm { name: String },
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Import { name, source } => import(client, &name, &source).await,
            Self::Build { name } => build(client, &name).await,
            Self::Ls(format) => {
                let row =
                    |t: &Template| vec![t.name.clone(), t.size_bytes.to_string(), print::time(t.created_at)];
                let templates: Vec<Template> = client.get(&["templates"]).fetch().await?;
                format.show(&templates, &["NAME", "SIZE", "CREATED"], |all| all.iter().map(row).collect())
            }
            Self::Rm { name } => client.delete(&["templates", &name]).call().await.map(drop),
        }
    }
}

async fn import(client: &Client, name: &str, source: &Path) -> Result<()> {
    let found = source.metadata().with_context(|| format!("cannot read {}", source.display()))?;
    let data = if found.is_dir() {
        transfer::archive(source, &TAR_OPTIONS)?
    } else {
        transfer::file(source).await?
    };
    eprintln!("Importing {} as {name}", source.display());
    let body = Body::wrap_stream(transfer::with_progress(data, found.is_file().then_some(found.len()))?);
    print::line(client.put(&["templates", name]).body(body).fetch::<Template>().await?.name)
}

async fn build(client: &Client, name: &str) -> Result<()> {
    // Minutes of work should not end at a server that is not there.
    client.get(&["status"]).call().await?;
    // /tmp is often small, and mounted so that nothing in it can run.
    let scratch = tempfile::tempdir_in("/var/tmp")?;
    let (recipe, archive) = (scratch.path().join("base.sh"), scratch.path().join("base.tar"));
    std::fs::write(&recipe, BASE_RECIPE)?;
    let built = tokio::process::Command::new("bash").args([&recipe, &archive]).status().await;
    ensure!(built.context("cannot run bash")?.success(), "the build failed");
    import(client, name, &archive).await
}
