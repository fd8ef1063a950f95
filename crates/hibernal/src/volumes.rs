//! `hibernal volume`, and the mounts of a new sandbox.

use anyhow::Result;
use clap::{Args, Subcommand};
use hibernal_api::wire::{Mount, NewMount, NewVolume, Quota, Save, Source, Volume};
use hibernal_engine::model::Size;
use reqwest::Method;

use crate::client::{self, Call, Client, variable};
use crate::print::{self, Format};
use crate::saves::show_history;

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Create a volume and print its name
    Create {
        name: String,
        /// Its quota [default: that of a sandbox's disk]
        #[arg(long)]
        size: Option<Size>,
        /// Copy a volume: as it is now, or with NAME@POINT as it was at a save or a time
        #[arg(long, value_name = "NAME")]
        from: Option<String>,
    },
    /// List volumes
    Ls(Format),
    /// Change a volume's quota
    Resize { name: String, size: Size },
    /// Return when all that was written to a volume is in the store, and print the save's id
    Save { name: String },
    /// List a volume's saves, newest first
    History {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Remove volumes with their saves, for good
    Rm {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { name, size, from } => {
                let request = client.post(&["volumes"]).json(&NewVolume { name, quota_bytes: size, from });
                print::line(print::patiently("Creating", request.fetch::<Volume>()).await?.name)
            }
            Self::Ls(format) => {
                let row = |it: &Volume| {
                    let (size, saved) = (
                        format!("{} of {}", it.used_bytes, it.quota_bytes),
                        it.saved_at.map_or("-".into(), print::time),
                    );
                    vec![
                        it.name.clone(),
                        size,
                        it.sandboxes.len().to_string(),
                        saved,
                        print::time(it.created_at),
                    ]
                };
                let volumes: Vec<Volume> = client.get(&["volumes"]).fetch().await?;
                format.show(&volumes, &["NAME", "USED", "SANDBOXES", "SAVED", "CREATED"], |all| {
                    all.iter().map(row).collect()
                })
            }
            Self::Resize { name, size } => client
                .request(Method::PATCH, &["volumes", &name])
                .json(&Quota { quota_bytes: size })
                .call()
                .await
                .map(drop),
            Self::Save { name } => print::line(
                print::patiently("Saving", client.post(&["volumes", &name, "saves"]).fetch::<Save>())
                    .await?
                    .id,
            ),
            Self::History { name, format } => {
                show_history(&client.get(&["volumes", &name, "saves"]).fetch().await?, format)
            }
            Self::Rm { names } => client::each(&names, |name| client.delete(&["volumes", name])).await,
        }
    }
}

#[derive(Debug, Args)]
pub(crate) struct Mounts {
    /// Mount a volume (NAME or NAME/SUBPATH), a /folder of the server, or s3://BUCKET/PREFIX with this shell's AWS_
    /// variables; may be repeated
    #[arg(long, short, value_name = "SOURCE:PATH[:ro]", value_parser = parts)]
    volume: Vec<(String, String, bool)>,
}

fn parts(text: &str) -> Result<(String, String, bool), &'static str> {
    let rest = text.strip_suffix(":ro").or(text.strip_suffix(":rw")).unwrap_or(text);
    let found = rest
        .rsplit_once(':')
        .filter(|(source, path)| !source.is_empty() && path.starts_with('/') && !path.starts_with("//"));
    found
        .map(|(source, path)| (source.into(), path.into(), text.ends_with(":ro")))
        .ok_or("it is like data:/data or data:/data:ro")
}

impl Mounts {
    pub(crate) fn request(self) -> Vec<NewMount> {
        self.volume
            .into_iter()
            .map(|(source, path, read_only)| NewMount {
                path: path.into(),
                read_only,
                source: source_of(source),
            })
            .collect()
    }
}

fn source_of(text: String) -> Source {
    match text.split_once('/') {
        _ if text.contains("://") => Source::Bucket {
            url: text,
            endpoint: variable("AWS_ENDPOINT_URL"),
            region: variable("AWS_REGION").or(variable("AWS_DEFAULT_REGION")),
            access_key_id: variable("AWS_ACCESS_KEY_ID"),
            secret_access_key: variable("AWS_SECRET_ACCESS_KEY"),
            session_token: variable("AWS_SESSION_TOKEN"),
        },
        Some(("", _)) => Source::Host { path: text },
        Some((name, subpath)) => Source::Volume { name: name.into(), subpath: Some(subpath.into()) },
        None => Source::Volume { name: text, subpath: None },
    }
}

/// As `--volume` takes it.
pub(crate) fn describe(Mount { path, read_only, source }: &Mount) -> String {
    let source = match source {
        Source::Volume { name, subpath } => format!("{name}{}", subpath.as_deref().unwrap_or_default()),
        Source::Host { path: source } | Source::Bucket { url: source, .. } => source.clone(),
    };
    format!("{source}:{path}{}", if *read_only { ":ro" } else { "" })
}
