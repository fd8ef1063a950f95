//! `hibernal template`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use hibernal_api::wire::{Build, NewBuild, NewTags, Template};
use hibernal_engine::image::registry_of;
use hibernal_engine::is_built_in;
use hibernal_engine::model::DEFAULT_TAG;
use reqwest::Body;

use crate::builds::{self, Credentials, Startup};
use crate::client::{Call, Client};
use crate::lifecycle::pair;
use crate::print::{self, Format};
use crate::{context, transfer};

/// What is mounted below a root directory, such as its `/proc`, is not part of it.
const TAR_OPTIONS: [&str; 4] = ["--numeric-owner", "--one-file-system", "--xattrs", "--xattrs-include=*"];

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Make or replace a template, and print its name
    Import {
        /// It may end in :TAG
        name: String,
        /// An image in a registry, an OCI layout, a "docker save" file, a root directory, or a tar of one
        source: String,
        #[command(flatten)]
        credentials: Credentials,
    },
    /// Build a template from a Dockerfile, or a built-in one, and print its name
    Build {
        /// It may end in :TAG. Built in are base, docker and code-interpreter-v1
        name: String,
        /// What COPY takes from [default: the current directory, unless the name is a built-in one]
        #[arg(value_name = "DIR")]
        directory: Option<PathBuf>,
        /// [default: DIR/Dockerfile]
        #[arg(long, short)]
        file: Option<PathBuf>,
        #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
        build_arg: Vec<(String, String)>,
        /// The stage that is wanted [default: the last]
        #[arg(long, value_name = "STAGE")]
        target: Option<String>,
        /// Run every step again
        #[arg(long)]
        no_cache: bool,
        /// Ask registries again what the names in FROM stand for
        #[arg(long)]
        pull: bool,
        #[command(flatten)]
        startup: Startup,
        #[command(flatten)]
        credentials: Credentials,
    },
    /// List templates
    Ls(Format),
    /// Print the log of a template's newest build, and follow it to its end
    Logs { name: String },
    /// Give further tags to a template
    Tag {
        /// It may end in :TAG
        name: String,
        #[arg(required = true)]
        tags: Vec<String>,
    },
    /// Remove a template, or with NAME:TAG one tag; sandboxes that use it keep working
    Rm { name: String },
    /// Empty the cache of layers and build steps
    Prune,
}

fn reference(template: &Template) -> String {
    if template.tag == DEFAULT_TAG {
        template.name.clone()
    } else {
        format!("{}:{}", template.name, template.tag)
    }
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Import { name, source, .. } if Path::new(&source).exists() => {
                upload(client, &name, source.as_ref()).await
            }
            Self::Import { name, source, credentials } => {
                let is_path = source.starts_with(['.', '/'])
                    || [".tar", ".tgz", ".gz", ".xz", ".zst"].iter().any(|end| source.ends_with(end));
                ensure!(!is_path, "there is no file or directory {source}");
                let logins = credentials.read(Some(registry_of(&source)?))?;
                builds::run(client, NewBuild { name, image: Some(source), logins, ..NewBuild::default() })
                    .await
            }
            Self::Build {
                name,
                directory,
                file,
                build_arg,
                target,
                no_cache,
                pull,
                startup,
                credentials,
            } => {
                let (args, logins) = (build_arg.into_iter().collect(), credentials.read(None)?);
                let mut build = NewBuild { name, args, target, no_cache, pull, logins, ..startup.into() };
                if directory.is_some() || file.is_some() || !is_built_in(&build.name) {
                    let directory = directory.unwrap_or(".".into());
                    let file = file.unwrap_or(directory.join("Dockerfile"));
                    build.dockerfile = Some(context::read_text(&file)?);
                    build.files = Some(context::upload(client, &directory, &file).await?);
                }
                builds::run(client, build).await
            }
            Self::Ls(format) => {
                let row = |it: &Template| {
                    vec![reference(it), it.size_bytes.to_string(), print::time(it.created_at)]
                };
                let templates: Vec<Template> = client.get(&["templates"]).fetch().await?;
                format.show(&templates, &["NAME", "SIZE", "CREATED"], |all| all.iter().map(row).collect())
            }
            Self::Logs { name } => {
                let all: Vec<Build> = client.get(&["builds"]).query(&[("name", &name)]).fetch().await?;
                let newest = all.first().with_context(|| format!("no build of {name:?} is known"))?;
                builds::follow(client, &newest.id, |line| print::line(line)).await
            }
            Self::Tag { name, tags } => {
                client.post(&["templates", &name, "tags"]).json(&NewTags { tags }).call().await.map(drop)
            }
            Self::Rm { name } => client.delete(&["templates", &name]).call().await.map(drop),
            Self::Prune => client.delete(&["build-cache"]).call().await.map(drop),
        }
    }
}

async fn upload(client: &Client, name: &str, source: &Path) -> Result<()> {
    let found = source.metadata().with_context(|| format!("cannot read {}", source.display()))?;
    let data = if found.is_dir() {
        transfer::archive(source, &TAR_OPTIONS)?
    } else {
        transfer::file(source).await?
    };
    eprintln!("Importing {} as {name}", source.display());
    let body = Body::wrap_stream(transfer::with_progress(data, found.is_file().then_some(found.len()))?);
    print::line(reference(&client.put(&["templates", name]).body(body).fetch().await?))
}
