//! Requests that the host makes for a tenant. None goes to a private address, whether by a name or a redirect, unless
//! the operator has listed its host.

use std::io;
use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use hibernal_net::is_public;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::LOCATION;
use reqwest::redirect::Policy;
use reqwest::{RequestBuilder, Response};
use url::{Host, Url};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const MOST_REDIRECTS: usize = 10;

pub type Download = BoxStream<'static, io::Result<Bytes>>;

#[derive(Debug, Clone, Default)]
pub struct PrivateHosts(Arc<Vec<Url>>);

impl FromStr for PrivateHosts {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |entry: &str| {
            let url = Url::parse(entry)
                .ok()
                .filter(|url| ["http", "https"].contains(&url.scheme()) && url.path() == "/");
            url.ok_or_else(|| {
                format!("{entry:?} is not like http://127.0.0.1:5000 or https://registry.example.com")
            })
        };
        let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        Ok(Self(Arc::new(entries.map(parse).collect::<Result<_, _>>()?)))
    }
}

fn refusal(host: &str) -> String {
    format!("{host} is a private address; the operator can allow it with --private-hosts")
}

impl PrivateHosts {
    pub fn lists(&self, url: &str) -> bool {
        Url::parse(url).is_ok_and(|url| self.0.iter().any(|listed| listed.origin() == url.origin()))
    }

    fn has_host(&self, host: &str) -> bool {
        self.0.iter().any(|listed| listed.host_str() == Some(host))
    }

    /// A name is checked when it is resolved.
    fn check(&self, url: &Url) -> Result<()> {
        let may_be_public = match url.host() {
            Some(Host::Domain(name)) => !self.has_host(name),
            Some(Host::Ipv4(address)) => is_public(address.into()),
            Some(Host::Ipv6(address)) => is_public(address.into()),
            None => false,
        };
        ensure!(may_be_public || self.lists(url.as_str()), refusal(&url.origin().ascii_serialization()));
        Ok(())
    }
}

impl Resolve for PrivateHosts {
    fn resolve(&self, name: Name) -> Resolving {
        let is_listed = self.has_host(name.as_str());
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let allowed: Vec<SocketAddr> =
                found.filter(|address| is_listed || is_public(address.ip())).collect();
            if allowed.is_empty() {
                Err(refusal(name.as_str()).into())
            } else {
                Ok(Box::new(allowed.into_iter()) as Addrs)
            }
        })
    }
}

#[derive(Debug, Clone)]
pub struct Web {
    http: reqwest::Client,
    pub(crate) private: PrivateHosts,
}

impl Web {
    pub fn new(private: &PrivateHosts) -> Result<Self> {
        // A proxy would resolve the names itself.
        let http = reqwest::Client::builder()
            .no_proxy()
            .dns_resolver(Arc::new(private.clone()))
            .redirect(Policy::none());
        let http = http.connect_timeout(CONNECT_TIMEOUT).read_timeout(LONGEST_SILENCE);
        Ok(Self {
            http: http.user_agent(concat!("hibernal/", env!("CARGO_PKG_VERSION"))).build()?,
            private: private.clone(),
        })
    }

    /// What `shape` adds, such as a password, goes to no other origin than that of `url`.
    pub(crate) async fn get(
        &self,
        url: &str,
        shape: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let mut url = Url::parse(url).with_context(|| format!("{url:?} is no URL"))?;
        let first = url.origin();
        for _ in 0..=MOST_REDIRECTS {
            self.private.check(&url)?;
            let (origin, request) = (url.origin(), self.http.get(url.clone()));
            let sent = if origin == first { shape(request) } else { request }.send().await;
            let response = sent.map_err(|error| {
                anyhow!(
                    "cannot reach {}: {}",
                    origin.ascii_serialization(),
                    anyhow::Error::from(error).root_cause()
                )
            })?;
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            match location.and_then(|location| url.join(location.to_str().ok()?).ok()) {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        bail!("there are too many redirects")
    }

    pub async fn download(&self, url: &str) -> Result<Download> {
        let response = self.get(url, |request| request).await?;
        ensure!(response.status().is_success(), "the answer is {}", response.status());
        Ok(body(response))
    }
}

pub(crate) fn body(response: Response) -> Download {
    response
        .bytes_stream()
        .map_err(|error| io::Error::other(anyhow::Error::from(error).root_cause().to_string()))
        .boxed()
}
