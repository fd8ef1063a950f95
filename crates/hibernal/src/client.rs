//! Finding the server, and calling its native API.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, ValueHint};
use futures_util::{Stream, StreamExt, TryStreamExt};
use hibernal_api::wire::{Interlude, Problem};
use hibernal_engine::{ADMIN_KEY_FILE, MAX_PAGE};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

pub(crate) const DEFAULT_ADDRESS: &str = "127.0.0.1:8700";
pub(crate) const API_KEY_VARIABLE: &str = "HIBERNAL_API_KEY";
/// Where in the data directory a server leaves its address.
pub(crate) const URL_FILE: &str = "url";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Args)]
pub(crate) struct Location {
    /// Where the server keeps everything
    #[arg(
        long, global = true, env = "HIBERNAL_DATA_DIR", value_name = "DIR", default_value = "/var/lib/hibernal",
        value_hint = ValueHint::DirPath,
    )]
    pub(crate) data_dir: PathBuf,
}

/// Files of variables often leave a carriage return or a space behind.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

#[derive(Debug, Clone)]
pub(crate) struct Client {
    pub(crate) http: reqwest::Client,
    pub(crate) url: String,
    pub(crate) key: String,
}

/// An error that the server gave.
#[derive(Debug)]
pub(crate) struct Refused(pub(crate) Problem);

impl std::fmt::Display for Refused {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0.detail)
    }
}

impl std::error::Error for Refused {}

impl Refused {
    pub(crate) fn has_code(error: &anyhow::Error, code: &str) -> bool {
        error.downcast_ref::<Self>().is_some_and(|refused| refused.0.code == code)
    }
}

impl Client {
    pub(crate) fn new(location: &Location) -> Result<Self> {
        let read =
            |name| std::fs::read_to_string(location.data_dir.join(name)).map(|text| text.trim().to_owned());
        let own = read(URL_FILE).unwrap_or_else(|_| format!("http://{DEFAULT_ADDRESS}"));
        let url = variable("HIBERNAL_URL").map_or(own.clone(), |url| url.trim_end_matches('/').into());
        let parsed = Url::parse(&url).ok().filter(|parsed| parsed.scheme().starts_with("http"));
        let parsed = parsed
            .with_context(|| format!("HIBERNAL_URL must look like http://{DEFAULT_ADDRESS}, not {url:?}"))?;
        let is_here = url == own || matches!(parsed.host_str(), Some("127.0.0.1" | "localhost" | "[::1]"));
        let key = match variable(API_KEY_VARIABLE) {
            Some(key) => key,
            None if is_here => read(ADMIN_KEY_FILE).with_context(|| {
                let file = location.data_dir.join(ADMIN_KEY_FILE);
                format!("set {API_KEY_VARIABLE}, or use sudo or --data-dir; cannot read {}", file.display())
            })?,
            // This machine's key is not another's to see.
            None => bail!("set {API_KEY_VARIABLE} to a key of {url}"),
        };
        let http = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT);
        // Loading the system's certificates takes longer than running a command.
        let http = if parsed.scheme() == "https" { http } else { http.tls_certs_only([]) };
        Ok(Self { http: if is_here { http.no_proxy() } else { http }.build()?, url, key })
    }

    /// `path` is the segments below `/api`.
    pub(crate) fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let path: String =
            path.iter().map(|part| format!("/{}", utf8_percent_encode(part, ESCAPED))).collect();
        self.http.request(method, format!("{}/api{path}", self.url)).bearer_auth(&self.key)
    }

    pub(crate) fn get(&self, path: &[&str]) -> RequestBuilder {
        self.request(Method::GET, path)
    }

    pub(crate) fn post(&self, path: &[&str]) -> RequestBuilder {
        self.request(Method::POST, path)
    }

    pub(crate) fn put(&self, path: &[&str]) -> RequestBuilder {
        self.request(Method::PUT, path)
    }

    pub(crate) fn delete(&self, path: &[&str]) -> RequestBuilder {
        self.request(Method::DELETE, path)
    }
}

pub(crate) trait Call {
    /// Fails unless the server reports success.
    async fn call(self) -> Result<Response>;
    async fn fetch<T: DeserializeOwned>(self) -> Result<T>;
}

impl Call for RequestBuilder {
    async fn call(self) -> Result<Response> {
        let response = self.send().await.map_err(|error| {
            let origin = error.url().map(|url| url.origin().ascii_serialization()).unwrap_or_default();
            let (unreachable, error) = (error.is_connect(), anyhow::Error::from(error));
            match unreachable {
                true => {
                    anyhow!("cannot reach {origin}: {}; is \"hibernal serve\" running?", error.root_cause())
                }
                false => anyhow!("the request failed: {}", error.root_cause()),
            }
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let problem =
            response.json().await.map_err(|_| anyhow!("the answer, {status}, is not a Hibernal server's"))?;
        Err(Refused(problem).into())
    }

    async fn fetch<T: DeserializeOwned>(self) -> Result<T> {
        self.call().await?.json().await.context("cannot read the server's answer")
    }
}

/// Every item of a list. `split` gives a page's items, and the way to the next.
pub(crate) async fn pages<P: DeserializeOwned, T>(
    request: impl Fn() -> RequestBuilder,
    split: fn(P) -> (Vec<T>, Option<String>),
) -> Result<Vec<T>> {
    let (mut all, mut after) = (Vec::new(), None);
    loop {
        let (items, next) =
            split(request().query(&[("limit", MAX_PAGE)]).query(&[("after", after)]).fetch().await?);
        all.extend(items);
        after = next;
        if after.is_none() {
            return Ok(all);
        }
    }
}

pub(crate) async fn each(names: &[String], request: impl Fn(&str) -> RequestBuilder) -> Result<()> {
    each_with(names, async |name| crate::print::patiently(name, request(name).call()).await).await
}

/// One failure does not keep the rest from being tried.
pub(crate) async fn each_with(names: &[String], call: impl AsyncFn(&str) -> Result<Response>) -> Result<()> {
    let mut failures = Vec::new();
    for name in names {
        failures.extend(call(name).await.err().map(|error| format!("{error:#}")));
    }
    ensure!(failures.is_empty(), failures.join("\nhibernal: "));
    Ok(())
}

/// The lines of a stream, without keepalives.
pub(crate) fn lines<T: DeserializeOwned>(response: Response) -> impl Stream<Item = Result<T>> + Unpin {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Line<T> {
        Own(T),
        Other(Interlude),
    }
    let text = FramedRead::new(
        StreamReader::new(response.bytes_stream().map_err(io::Error::other)),
        LinesCodec::new(),
    );
    let parse = |line: Result<String, _>| -> Result<Option<T>> {
        ensure!(line.is_ok(), "the connection to the server was lost");
        match serde_json::from_str(&line?).context("cannot read the server's answer")? {
            Line::Own(line) => Ok(Some(line)),
            Line::Other(Interlude::Keepalive) => Ok(None),
            Line::Other(Interlude::Error(problem)) => Err(Refused(problem).into()),
        }
    };
    text.filter_map(move |line| std::future::ready(parse(line).transpose()))
}
