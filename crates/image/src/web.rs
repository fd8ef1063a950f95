//! Requests that the host makes for a tenant. None goes to a private address, whether by a name or a redirect, unless
//! the operator has listed its host, and none to where the operator's ceiling denies.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use hibernal_net::{Bounds, is_public};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::LOCATION;
use reqwest::redirect::Policy;
use reqwest::{RequestBuilder, Response};
use tokio::sync::Mutex;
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
}

/// Where requests to one port may go.
#[derive(Debug, Clone)]
struct Gate {
    private: PrivateHosts,
    bounds: Arc<Bounds>,
    port: u16,
}

impl Gate {
    fn admit(&self, name: Option<&str>, address: Option<IpAddr>) -> Result<()> {
        let host = name.map_or_else(|| address.iter().map(IpAddr::to_string).collect(), String::from);
        ensure!(address.is_none_or(is_public), refusal(&host));
        let is_allowed =
            self.bounds.may_fetch(name.map(|name| name.trim_end_matches('.')), address, self.port);
        ensure!(is_allowed, "the server's egress rules deny {host}:{}", self.port);
        Ok(())
    }

    /// A name's addresses are checked when it is resolved.
    fn check(&self, url: &Url) -> Result<()> {
        match url.host() {
            _ if self.private.lists(url.as_str()) => Ok(()),
            Some(Host::Domain(name)) if !self.private.has_host(name) => self.admit(Some(name), None),
            Some(Host::Ipv4(address)) if is_public(address.into()) => self.admit(None, Some(address.into())),
            Some(Host::Ipv6(address)) if is_public(address.into()) => self.admit(None, Some(address.into())),
            _ => bail!(refusal(&url.origin().ascii_serialization())),
        }
    }
}

impl Resolve for Gate {
    fn resolve(&self, name: Name) -> Resolving {
        let gate = self.clone();
        Box::pin(async move {
            let (name, mut problem) = (name.as_str(), None);
            let mut found: Vec<SocketAddr> = tokio::net::lookup_host((name, 0)).await?.collect();
            if !gate.private.has_host(name) {
                found.retain(|to| {
                    gate.admit(Some(name), Some(to.ip())).map_err(|it| problem = Some(it)).is_ok()
                });
            }
            match problem.filter(|_| found.is_empty()) {
                Some(problem) => Err(problem.into()),
                None => Ok(Box::new(found.into_iter()) as Addrs),
            }
        })
    }
}

#[derive(Debug, Clone)]
pub struct Web {
    pub(crate) private: PrivateHosts,
    bounds: Arc<Bounds>,
    /// By port, since rules have ports and a resolver is told of none.
    clients: Arc<Mutex<HashMap<u16, reqwest::Client>>>,
}

impl Web {
    pub fn new(private: &PrivateHosts, bounds: &Bounds) -> Self {
        Self { private: private.clone(), bounds: bounds.clone().into(), clients: Arc::default() }
    }

    async fn client_for(&self, url: &Url) -> Result<reqwest::Client> {
        let port = url.port_or_known_default().unwrap_or_default();
        let gate = Gate { private: self.private.clone(), bounds: self.bounds.clone(), port };
        gate.check(url)?;
        Ok(match self.clients.lock().await.entry(port) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(place) => {
                // A proxy would resolve the names itself.
                let http = reqwest::Client::builder().no_proxy().dns_resolver(Arc::new(gate));
                let http = http.redirect(Policy::none()).connect_timeout(CONNECT_TIMEOUT);
                let http = http.user_agent(concat!("hibernal/", env!("CARGO_PKG_VERSION")));
                place.insert(http.read_timeout(LONGEST_SILENCE).build()?).clone()
            }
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
            let (origin, request) = (url.origin(), self.client_for(&url).await?.get(url.clone()));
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
