//! The server's own connections for a sandbox: direct, or through the operator's proxy, the sandbox's, or both.

use std::fmt;
use std::net::SocketAddrV4;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use hibernal_catalog::model::{ProxyTls, SocksProxy};
use http::header::{HOST, PROXY_AUTHORIZATION};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_socks::tcp::Socks5Stream;
use url::Url;

use crate::dns;
use crate::link::Client;

const PATIENCE: Duration = Duration::from_secs(30);
const MAX_LOGIN: usize = 255;

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// Another proxy.
#[derive(Clone, PartialEq, Eq)]
pub struct Upstream {
    speaks_http: bool,
    host: String,
    port: u16,
    login: Option<(String, String)>,
    tls: Option<ProxyTls>,
}

impl fmt::Debug for Upstream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

impl FromStr for Upstream {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let form =
            "a proxy looks like http://[USER:PASSWORD@]HOST:PORT or socks5://[USER:PASSWORD@]HOST:PORT";
        let url = Url::parse(text.trim())
            .ok()
            .filter(|url| ["http", "socks5"].contains(&url.scheme()))
            .ok_or(form)?;
        let plain = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        Ok(Self {
            speaks_http: url.scheme() == "http",
            host: url.host_str().ok_or(form)?.trim_matches(['[', ']']).into(),
            port: url.port_or_known_default().ok_or(form)?,
            login: url.password().map(|password| (plain(url.username()), plain(password))),
            tls: None,
        })
    }
}

impl Upstream {
    /// Fails for one that could never work.
    pub fn socks(proxy: &SocksProxy, password: Option<String>) -> Result<Self> {
        let parsed = format!("socks5://{}", proxy.address).parse::<Self>().ok();
        let parsed = parsed.filter(|_| !proxy.address.contains(['@', '/']));
        let parsed = parsed.context("a proxy's address looks like proxy.example.com:1080")?;
        let lengths = [&proxy.username, &password].map(|part| part.as_ref().map_or(0, String::len));
        ensure!(
            lengths == [0, 0] || lengths.iter().all(|length| (1..=MAX_LOGIN).contains(length)),
            "a proxy's user and password go together, and have at most {MAX_LOGIN} bytes each"
        );
        let login = proxy.username.clone().zip(password).filter(|_| lengths != [0, 0]);
        let upstream = Self { login, tls: proxy.tls.clone(), ..parsed };
        upstream.tls().map(|_| upstream)
    }

    fn tls(&self) -> Result<Option<(Option<RootCertStore>, ServerName<'static>)>> {
        let Some(ProxyTls { server_name, authorities }) = &self.tls else { return Ok(None) };
        let roots = authorities.as_ref().map(|text| {
            let mut roots = RootCertStore::empty();
            CertificateDer::pem_slice_iter(text.as_bytes())
                .try_for_each(|found| roots.add(found.ok()?).ok())?;
            Some(roots).filter(|roots| !roots.is_empty())
        });
        let roots = roots.map(|roots| roots.context("the proxy's authorities are not certificates in PEM"));
        let name = ServerName::try_from(server_name.clone().unwrap_or_else(|| self.host.clone()));
        Ok(Some((roots.transpose()?, name.context("the proxy's server name is unfit")?)))
    }

    /// Asks the proxy at the other end of `stream` for a connection.
    async fn tunnel(&self, mut stream: Box<dyn Stream>, host: &str, port: u16) -> Result<Box<dyn Stream>> {
        if let Some((roots, name)) = self.tls()? {
            stream = secure(stream, name, roots).await?;
        }
        if self.speaks_http {
            return self.tunnel_by_http(stream, host, port).await;
        }
        Ok(Box::new(match &self.login {
            Some((user, password)) => {
                Socks5Stream::connect_with_password_and_socket(stream, (host, port), user, password).await?
            }
            None => Socks5Stream::connect_with_socket(stream, (host, port)).await?,
        }))
    }

    async fn tunnel_by_http(
        &self,
        stream: Box<dyn Stream>,
        host: &str,
        port: u16,
    ) -> Result<Box<dyn Stream>> {
        let target = format!("{host}:{port}");
        let mut request = http::Request::connect(&target).header(HOST, &target);
        if let Some((user, password)) = &self.login {
            let login = BASE64_STANDARD.encode(format!("{user}:{password}"));
            request = request.header(PROXY_AUTHORIZATION, format!("Basic {login}"));
        }
        let (mut proxy, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let ask = async {
            let answer = proxy.send_request(request.body(Empty::<Bytes>::new())?).await?;
            ensure!(answer.status().is_success(), "the server's proxy has answered {}", answer.status());
            Ok(hyper::upgrade::on(answer).await?)
        };
        let (tunnel, ()) = tokio::try_join!(ask, async { Ok(connection.with_upgrades().await?) })?;
        Ok(Box::new(TokioIo::new(tunnel)))
    }
}

/// Without `roots` it trusts the system's.
pub(super) async fn secure(
    stream: Box<dyn Stream>,
    name: ServerName<'static>,
    roots: Option<RootCertStore>,
) -> Result<Box<dyn Stream>> {
    static SYSTEM: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.into()
    });
    let roots = match roots {
        Some(roots) => roots.into(),
        None => tokio::task::spawn_blocking(|| SYSTEM.clone()).await?,
    };
    let config = Arc::new(crate::tls::client()?.with_root_certificates(roots).with_no_client_auth());
    let handshake = tokio::time::timeout(PATIENCE, TlsConnector::from(config).connect(name, stream));
    Ok(Box::new(handshake.await.context("the TLS handshake takes too long")??))
}

/// A way to an address that has been found to be allowed.
#[derive(Debug)]
pub(super) struct Route {
    pub(super) to: SocketAddrV4,
    /// One that is known to have that address.
    pub(super) name: Option<String>,
    pub(super) own: Option<Upstream>,
    pub(super) client: Arc<Client>,
}

impl Route {
    pub(super) async fn dial(&self) -> Result<Box<dyn Stream>> {
        let dial = async {
            let Some(proxy) = &self.own else { return self.leave_for(self.to).await };
            let address =
                self.find(proxy).await.context("the sandbox's proxy has no address that it may reach")?;
            let host = self.name.clone().unwrap_or_else(|| self.to.ip().to_string());
            proxy.tunnel(self.leave_for(address).await?, &host, self.to.port()).await
        };
        tokio::time::timeout(PATIENCE, dial).await.context("connecting takes too long")?
    }

    /// A proxy of the tenant's can lead anywhere, so the operator has to allow the way to it.
    async fn find(&self, Upstream { host, port, .. }: &Upstream) -> Option<SocketAddrV4> {
        let bounds = &self.client.bounds;
        let mut found = match host.parse() {
            Ok(address) => vec![address],
            Err(_) if bounds.ceiling.resolves(host) => dns::addresses_of(&self.client, host).await,
            Err(_) => return None,
        };
        found.retain(|ip| bounds.may_dial((*ip).into()) && bounds.ceiling.allows(*ip, *port, Some(host)));
        found.first().map(|address| SocketAddrV4::new(*address, *port))
    }

    /// The operator's proxy is given the address, since it might resolve the name to a private one.
    async fn leave_for(&self, to: SocketAddrV4) -> Result<Box<dyn Stream>> {
        let socket = match &self.client.bounds.upstream {
            Some(proxy) => TcpStream::connect((proxy.host.as_str(), proxy.port)).await?,
            None => TcpStream::connect(to).await?,
        };
        super::tune(&socket);
        match &self.client.bounds.upstream {
            Some(proxy) => proxy.tunnel(Box::new(socket), &to.ip().to_string(), to.port()).await,
            None => Ok(Box::new(socket)),
        }
    }
}
