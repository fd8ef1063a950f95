//! The documents that describe an image, in OCI's form and in Docker's. Only what is used is read.

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::BoxFuture;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::Variables;

pub(crate) const MAX_DOCUMENT: usize = 8 << 20;
const MAX_LAYERS: usize = 256;
const DEEPEST_INDEX: usize = 4;

#[derive(Debug)]
pub struct Image {
    pub config: Config,
    pub layers: Vec<Layer>,
}

#[derive(Debug)]
pub struct Config {
    pub env: Variables,
    pub user: Option<String>,
    pub workdir: Option<String>,
}

#[derive(Debug)]
pub struct Layer {
    /// Where it is in an archive.
    pub path: String,
    /// Of its bytes as they are stored. An old archive does not say.
    pub digest: Option<String>,
    /// Of its tar.
    pub diff_id: String,
    pub size: Option<u64>,
}

#[derive(Deserialize)]
pub(crate) struct Descriptor {
    pub(crate) digest: String,
    size: Option<u64>,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Document {
    Index { manifests: Vec<Descriptor> },
    Manifest { config: Descriptor, layers: Vec<Descriptor> },
}

/// Where an image's documents are found by their digests.
pub(crate) trait Documents: Sync {
    fn fetch<'a>(&'a self, digest: &'a str, is_manifest: bool) -> BoxFuture<'a, Result<Vec<u8>>>;
}

/// This machine's, as images name it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub(crate) fn json<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).with_context(|| format!("the image's {what} is malformed"))
}

pub(crate) fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// It fails for anything but a digest, and so may be called before one goes into a URL.
pub(crate) fn blob_path(digest: &str) -> Result<String> {
    let hash = digest.strip_prefix("sha256:").filter(|hash| is_hash(hash));
    Ok(format!("blobs/sha256/{}", hash.with_context(|| format!("{digest:.80} is no SHA-256 digest"))?))
}

pub(crate) fn verified(bytes: Vec<u8>, digest: &str) -> Result<Vec<u8>> {
    let found = format!("sha256:{}", hex::encode(Sha256::digest(&bytes)));
    ensure!(found == digest, "the image is damaged: a document has the digest {found}, and not {digest}");
    Ok(bytes)
}

/// Follows an index or a manifest to the image for this machine.
pub(crate) async fn resolve(mut document: Vec<u8>, source: &impl Documents) -> Result<Image> {
    let fetch = async |digest: &str, is_manifest| {
        blob_path(digest)?;
        verified(source.fetch(digest, is_manifest).await?, digest)
    };
    for _ in 0..DEEPEST_INDEX {
        match json(&document, "manifest")? {
            Document::Index { manifests } => document = fetch(&choose(manifests)?, true).await?,
            Document::Manifest { config, layers } => {
                let place =
                    |layer: Descriptor| Ok((blob_path(&layer.digest)?, Some(layer.digest), layer.size));
                return assemble(
                    &fetch(&config.digest, false).await?,
                    layers.into_iter().map(place).collect::<Result<_>>()?,
                );
            }
        }
    }
    bail!("the image's indexes are nested too deeply")
}

fn choose(mut manifests: Vec<Descriptor>) -> Result<String> {
    let is_ours = |platform: &Platform| platform.os == "linux" && platform.architecture == architecture();
    manifests.retain(|manifest| manifest.platform.as_ref().is_none_or(is_ours));
    let first =
        manifests.first().with_context(|| format!("there is no image for linux/{}", architecture()))?;
    let is_same_image = |other: &Descriptor| other.digest == first.digest || other.platform.is_some();
    ensure!(manifests.iter().all(is_same_image), crate::archive::SEVERAL);
    Ok(first.digest.clone())
}

/// `places` has each layer's path, digest and size.
pub(crate) fn assemble(config: &[u8], places: Vec<(String, Option<String>, Option<u64>)>) -> Result<Image> {
    #[derive(Deserialize)]
    struct Whole {
        #[serde(flatten)]
        platform: Platform,
        config: Option<Settings>,
        rootfs: Root,
    }
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Settings {
        env: Option<Vec<String>>,
        user: Option<String>,
        working_dir: Option<String>,
    }
    #[derive(Deserialize)]
    struct Root {
        diff_ids: Option<Vec<String>>,
    }
    let Whole { platform: Platform { os, architecture: theirs }, config, rootfs } =
        json(config, "configuration")?;
    ensure!(
        os == "linux" && theirs == architecture(),
        "the image is for {os}/{theirs}, and this server runs linux/{}",
        architecture()
    );
    let (settings, diff_ids) = (config.unwrap_or_default(), rootfs.diff_ids.unwrap_or_default());
    ensure!(diff_ids.len() == places.len(), "the image's manifest and configuration have different layers");
    ensure!(places.len() <= MAX_LAYERS, "an image has at most {MAX_LAYERS} layers");
    let variable = |pair: &String| pair.split_once('=').map(|(name, value)| (name.into(), value.into()));
    let config = Config {
        env: settings.env.iter().flatten().filter_map(variable).collect(),
        user: settings.user.filter(|user| !user.is_empty()),
        workdir: settings.working_dir.filter(|workdir| !workdir.is_empty()),
    };
    let layer = |((path, digest, size), diff_id)| Layer { path, digest, diff_id, size };
    Ok(Image { config, layers: places.into_iter().zip(diff_ids).map(layer).collect() })
}
