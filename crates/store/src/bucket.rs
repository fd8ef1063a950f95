//! Objects by name, and records: JSON behind a line that gives its format and checksum.
//!
//! ```text
//! hibernal 1 <BLAKE3 of the rest, in hex>
//! {"...": ...}
//! ```
//!
//! Where that line ends in ` sealed`, the rest is a nonce and the encrypted JSON.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, PutMode, PutPayload, RetryConfig};
use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;
use url::Url;

use crate::error::optional;
use crate::sealing::Sealing;
use crate::tally::count;
use crate::{Error, Result};

const FORMAT: u32 = 1;
const SEALED: &str = "sealed";
const MAX_RECORD: u64 = 256 << 20;
/// How many small requests one piece of work has under way.
pub(crate) const PARALLEL: usize = 32;

#[derive(Debug)]
pub(crate) struct Bucket(Arc<dyn ObjectStore>, RwLock<Sealing>);

fn connect(url: &Url) -> anyhow::Result<Arc<dyn ObjectStore>> {
    // Whoever needs an answer tries again by itself, and meanwhile should be able to say what is wrong.
    let retry = RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(10), ..Default::default() };
    // Plain HTTP is used only if the operator names such an endpoint.
    let http = ClientConfigKey::AllowHttp;
    let address = url.as_str();
    let remote: Arc<dyn ObjectStore> = match url.scheme() {
        "memory" if cfg!(test) => return Ok(Arc::new(object_store::memory::InMemory::new())),
        "file" => {
            let path = url.to_file_path().ok().context("a directory is named as file:///absolute/path")?;
            std::fs::create_dir_all(&path)?;
            let local = LocalFileSystem::new_with_prefix(path)?;
            return Ok(Arc::new(local.with_fsync(true).with_automatic_cleanup(true)));
        }
        "s3" => {
            let builder = AmazonS3Builder::from_env().with_url(address).with_retry(retry);
            Arc::new(builder.with_config(AmazonS3ConfigKey::Client(http), "true").build()?)
        }
        "gs" => {
            let builder = GoogleCloudStorageBuilder::from_env().with_url(address).with_retry(retry);
            Arc::new(builder.with_config(GoogleConfigKey::Client(http), "true").build()?)
        }
        "az" => {
            let builder = MicrosoftAzureBuilder::from_env().with_url(address).with_retry(retry);
            Arc::new(builder.with_config(AzureConfigKey::Client(http), "true").build()?)
        }
        other => bail!("{other}:// is none of s3://, gs://, az:// and file://"),
    };
    Ok(Arc::new(PrefixStore::new(remote, Path::from_url_path(url.path())?)))
}

fn failure(name: &str, error: object_store::Error) -> Error {
    match error {
        // A provider answers the same for a bucket that is missing.
        object_store::Error::NotFound { source, .. } if !source.to_string().contains("NoSuchBucket") => {
            Error::missing(name)
        }
        error => Error::Unavailable(format!("{:.500}", anyhow::Error::from(error).root_cause().to_string())),
    }
}

fn unavailable(error: object_store::Error) -> Error {
    match failure("", error) {
        Error::Damaged(_) => Error::Unavailable("its bucket or directory was not found".into()),
        error => error,
    }
}

impl Bucket {
    pub(crate) fn open(url: &str, sealing: Sealing) -> anyhow::Result<Self> {
        let url =
            Url::parse(url).context("a store looks like s3://bucket/prefix or file:///absolute/path")?;
        ensure!(
            url.username().is_empty() && url.password().is_none() && url.query().is_none(),
            "credentials and options go in variables such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL"
        );
        Ok(Self(connect(&url)?, sealing.into()))
    }

    pub(crate) fn sealing(&self) -> Sealing {
        *self.1.read()
    }

    pub(crate) fn set_sealing(&self, sealing: Sealing) {
        *self.1.write() = sealing;
    }

    /// False if the name is taken, which may be by this very request, retried.
    pub(crate) async fn create(&self, name: &str, data: impl Into<PutPayload>) -> Result<bool> {
        let data = data.into();
        count(|it| {
            it.writes += 1;
            it.uploaded_bytes += data.content_length() as u64;
        });
        match self.0.put_opts(&name.into(), data, PutMode::Create.into()).await {
            // S3 answers the same while another write to the name is under way, which may yet fail.
            Err(object_store::Error::AlreadyExists { .. }) => {
                let contested = || Error::Unavailable(format!("{name} is being written already"));
                self.size(name).await?.map(|_| false).ok_or_else(contested)
            }
            result => result.map(|_| true).map_err(unavailable),
        }
    }

    pub(crate) async fn size(&self, name: &str) -> Result<Option<u64>> {
        count(|it| it.reads += 1);
        optional(
            self.0.head(&name.into()).await.map(|found| found.size).map_err(|error| failure(name, error)),
        )
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Bytes> {
        count(|it| it.reads += 1);
        let found = self.0.get(&name.into()).await.map_err(|error| failure(name, error))?;
        if found.meta.size > MAX_RECORD {
            return Err(Error::corrupt(name, "it is too large"));
        }
        found.bytes().await.map_err(|error| failure(name, error))
    }

    pub(crate) async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes> {
        count(|it| it.reads += 1);
        let cut = || Error::corrupt(name, "it is cut short");
        match self.0.get_range(&name.into(), range.clone()).await.map_err(|error| failure(name, error)) {
            Ok(data) if data.len() as u64 == range.end - range.start => Ok(data),
            Ok(_) => Err(cut()),
            // No error is set aside for a range that starts past the end.
            Err(Error::Unavailable(_)) if matches!(self.size(name).await, Ok(Some(size)) if size < range.end) => {
                Err(cut())
            }
            Err(error) => Err(error),
        }
    }

    /// The sizes of all objects below `prefix`, by the rest of their names.
    pub(crate) async fn list(&self, prefix: &str) -> Result<Vec<(String, u64)>> {
        count(|it| it.writes += 1);
        let found =
            self.0.list(Some(&prefix.into())).map_err(unavailable).try_filter_map(|object| async move {
                let rest =
                    object.location.as_ref().strip_prefix(prefix).and_then(|rest| rest.strip_prefix('/'));
                Ok(rest.map(|rest| (rest.to_owned(), object.size)))
            });
        found.try_collect().await
    }

    pub(crate) async fn top_directories(&self) -> Result<Vec<String>> {
        let found = self.0.list_with_delimiter(None).await.map_err(unavailable)?;
        Ok(found.common_prefixes.iter().map(ToString::to_string).collect())
    }

    /// In no particular order. One that is missing is no error.
    pub(crate) async fn delete(&self, names: Vec<String>) -> Result<()> {
        let deleted = self.0.delete_stream(stream::iter(names).map(|name| Ok(name.into())).boxed());
        deleted
            .map(|result| optional(result.map_err(|error| failure("", error))).map(drop))
            .try_collect()
            .await
    }

    pub(crate) async fn create_record(&self, name: &str, record: &impl Serialize) -> Result<bool> {
        self.create_as(name, record, self.sealing().is_on).await
    }

    pub(crate) async fn record<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.record_as(name, self.sealing().is_on).await
    }

    pub(crate) async fn create_as(&self, name: &str, record: &impl Serialize, seals: bool) -> Result<bool> {
        let json = serde_json::to_string(record).map_err(anyhow::Error::from)? + "\n";
        let (body, flag) = match seals {
            true => (self.sealing().seal(name, json.as_bytes())?, format!(" {SEALED}")),
            false => (json.into(), String::new()),
        };
        let head = format!("hibernal {FORMAT} {}{flag}\n", blake3::hash(&body));
        self.create(name, [head.as_bytes(), &body].concat()).await
    }

    pub(crate) async fn record_as<T: DeserializeOwned>(&self, name: &str, must_be_sealed: bool) -> Result<T> {
        let data = self.get(name).await?;
        let (head, body) =
            data.split_at(data.iter().position(|byte| *byte == b'\n').map_or(0, |end| end + 1));
        let head = String::from_utf8_lossy(head);
        let mut words = head.split_whitespace();
        match words.next().filter(|magic| *magic == "hibernal").and_then(|_| words.next()?.parse().ok()) {
            Some(FORMAT) if words.next() == Some(&blake3::hash(body).to_hex()) => {}
            Some(format) if format > FORMAT => return Err(Error::Newer { object: name.into(), format }),
            _ => return Err(Error::corrupt(name, "its checksum is wrong")),
        }
        let parse = |json: &[u8]| serde_json::from_slice(json).map_err(|error| Error::corrupt(name, error));
        match words.next() {
            Some(SEALED) => parse(&self.sealing().open(name, body)?),
            _ if must_be_sealed => Err(Error::corrupt(name, "it is not encrypted, though the store is")),
            _ => parse(body),
        }
    }
}
