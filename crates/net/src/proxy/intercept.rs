//! Opening a sandbox's HTTPS requests, so that secrets can be put in on their way out.

use std::convert::Infallible;
use std::fmt::Debug;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use http::header::{CONNECTION, HOST};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::Authority;
use super::sniff::name_in;
use super::upstream::{Route, Stream, secure};
use crate::link::Client;

/// It is asked anew for each connection and request, so a change of a secret applies at once.
pub trait Injector: Debug + Send + Sync {
    /// `None` if no request to the host gets anything, which then is not opened.
    fn authority_for(&self, host: &str) -> Option<Arc<Authority>>;

    /// The request will go to a server that has proved to be `host`. An error is shown to the sandbox.
    fn inject(&self, host: &str, request: &mut Parts) -> Result<(), String>;
}

struct Exchange {
    host: String,
    client: Arc<Client>,
    route: Route,
    server: tokio::sync::Mutex<Option<SendRequest<Incoming>>>,
    /// They end with the sandbox's connection.
    tasks: Mutex<JoinSet<()>>,
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

pub(super) async fn serve(
    socket: impl Stream + 'static,
    host: &str,
    authority: &Authority,
    client: Arc<Client>,
    route: Route,
) -> Result<()> {
    let socket = TlsAcceptor::from(authority.pose_as(host)?).accept(socket).await?;
    let (server, tasks, upgrade) = Default::default();
    let exchange = Arc::new(Exchange { host: host.into(), client, route, server, tasks, upgrade });
    let service = service_fn(|request| {
        let exchange = exchange.clone();
        async move { Ok::<_, Infallible>(exchange.answer(request).await) }
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.preserve_header_case(true).serve_connection(TokioIo::new(socket), service).with_upgrades().await?;
    let upgrade = exchange.upgrade.lock().take();
    if let Some((inner, outer)) = upgrade {
        let (inner, outer) = tokio::try_join!(inner, outer)?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(inner), &mut TokioIo::new(outer)).await?;
    }
    Ok(())
}

impl Exchange {
    async fn answer(&self, request: Request<Incoming>) -> Response<Either<Incoming, Full<Bytes>>> {
        let (mut head, body) = request.into_parts();
        let (status, problem) = match self.prepare(&mut head) {
            Err(problem) => {
                self.client.report(format!("https {}: {problem}", self.host));
                (StatusCode::FORBIDDEN, problem)
            }
            Ok(()) => match self.forward(Request::from_parts(head, body)).await {
                Ok(response) => return response.map(Either::Left),
                Err(error) => (StatusCode::BAD_GATEWAY, format!("cannot reach {}: {error:#}", self.host)),
            },
        };
        let mut response = Response::new(Either::Right(format!("hibernal: {problem}\n").into()));
        *response.status_mut() = status;
        response.headers_mut().insert(CONNECTION, http::HeaderValue::from_static("close"));
        response
    }

    fn prepare(&self, head: &mut Parts) -> Result<(), String> {
        // One server may answer for many names, and would hand the secret to whichever the request asks for.
        let hosts: Vec<_> =
            head.headers.get_all(HOST).iter().map(|value| name_in(value.as_bytes())).collect();
        if hosts != [Some(self.host.clone())] || head.uri.authority().is_some() {
            return Err("a request has to name the host that its connection was made for".into());
        }
        if head.method.as_str().eq_ignore_ascii_case(Method::TRACE.as_str()) {
            return Err("TRACE would echo secrets".into());
        }
        self.client.rules().injector.iter().try_for_each(|injector| injector.inject(&self.host, head))
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Response<Incoming>> {
        let (mut kept, inner) = (self.server.lock().await, request.extensions_mut().remove::<OnUpgrade>());
        if let Some(server) = &mut *kept
            && server.ready().await.is_err()
        {
            *kept = None;
        }
        let server = match &mut *kept {
            Some(server) => server,
            none => none.insert(self.connect().await?),
        };
        let mut response = server.send_request(request).await.context("it gave no answer")?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            *self.upgrade.lock() = inner.map(|inner| (inner, hyper::upgrade::on(&mut response)));
        }
        Ok(response)
    }

    async fn connect(&self) -> Result<SendRequest<Incoming>> {
        let stream = secure(self.route.dial().await?, self.host.clone().try_into()?, None).await?;
        let mut http = hyper::client::conn::http1::Builder::new();
        let (server, connection) = http.preserve_header_case(true).handshake(TokioIo::new(stream)).await?;
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(async { drop(connection.with_upgrades().await) });
        Ok(server)
    }
}
