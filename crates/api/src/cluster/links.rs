//! Connections to other nodes. They are HTTP/1, so a slow stream holds up no other and WebSockets pass as they are.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Request;
use axum::http::Method;
use axum::response::Response;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hibernal_engine::tls::Mutual;
use hibernal_engine::{Ask, Peers};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpStream;

use crate::extract::MAX_MESSAGE;
use crate::server::tune;

const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
/// What is sent to a node that has died cannot be told from what has reached it. A new connection shows that it lives.
const REUSED_WITHIN: Duration = Duration::from_secs(2);
/// So does a ping, which saves the next request a handshake. A node gets them for this long after its last request.
const KEPT_WARM: Duration = Duration::from_mins(10);
const BETWEEN_PINGS: Duration = Duration::from_millis(800);

pub(super) enum Failure {
    Unsent,
    Unanswered,
}

/// With when its last answer ended.
type Idle = (SendRequest<Body>, Instant);

#[derive(Debug)]
pub(super) struct Links {
    tls: Mutual,
    idle: Mutex<HashMap<SocketAddr, Vec<Idle>>>,
    asked_at: Mutex<HashMap<SocketAddr, Instant>>,
}

impl Links {
    pub(super) fn new(tls: Mutual) -> Arc<Self> {
        let links = Arc::new(Self { tls, idle: Mutex::default(), asked_at: Mutex::default() });
        let weak = Arc::downgrade(&links);
        tokio::spawn(async move {
            while weak.upgrade().map(|links| links.ping_all()).is_some() {
                tokio::time::sleep(BETWEEN_PINGS).await;
            }
        });
        links
    }

    fn ping_all(self: &Arc<Self>) {
        let mut asked_at = self.asked_at.lock();
        asked_at.retain(|_, at| at.elapsed() < KEPT_WARM);
        for (&address, _) in asked_at.iter().filter(|(_, at)| at.elapsed() > BETWEEN_PINGS) {
            let Some(link) = self.reuse(address) else { continue };
            let (links, mut ping) = (self.clone(), Request::new(Body::empty()));
            *ping.method_mut() = Method::HEAD;
            tokio::spawn(async move {
                tokio::time::timeout(REUSED_WITHIN, links.send(address, link, ping)).await
            });
        }
    }

    fn reuse(&self, address: SocketAddr) -> Option<SendRequest<Body>> {
        let mut idle = self.idle.lock();
        idle.retain(|_, links| {
            links.retain(|(link, since)| link.is_ready() && since.elapsed() < REUSED_WITHIN);
            !links.is_empty()
        });
        Some(idle.get_mut(&address)?.pop()?.0)
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<SendRequest<Body>> {
        let socket = TcpStream::connect(address).await?;
        tune(&socket);
        let stream = TokioIo::new(self.tls.connect(socket).await?);
        let (link, connection) = http1::Builder::new()
            .preserve_header_case(true)
            .handshake(stream)
            .await
            .map_err(io::Error::other)?;
        tokio::spawn(connection.with_upgrades());
        Ok(link)
    }

    pub(super) async fn open(&self, address: SocketAddr) -> Result<SendRequest<Body>, Failure> {
        self.asked_at.lock().insert(address, Instant::now());
        match self.reuse(address) {
            Some(link) => Ok(link),
            None => tokio::time::timeout(CONNECT_PATIENCE, self.connect(address))
                .await
                .unwrap_or_else(|late| Err(late.into()))
                .inspect_err(|error| tracing::debug!("cannot reach the node at {address}: {error}"))
                .map_err(|_| Failure::Unsent),
        }
    }

    pub(super) async fn send(
        self: &Arc<Self>,
        address: SocketAddr,
        mut link: SendRequest<Body>,
        request: Request,
    ) -> Result<Response<Incoming>, Failure> {
        let fate = |mut error: hyper::client::conn::TrySendError<_>| {
            error.take_message().map_or(Failure::Unanswered, |_| Failure::Unsent)
        };
        let (response, links) = (link.try_send_request(request).await.map_err(fate)?, self.clone());
        tokio::spawn(async move {
            if link.ready().await.is_ok() {
                links.idle.lock().entry(address).or_default().push((link, Instant::now()));
            }
        });
        Ok(response)
    }
}

/// What the engine asks through.
#[derive(Debug)]
pub(super) struct Asker(pub(super) Arc<Links>);

impl Peers for Asker {
    fn ask<'a>(
        &'a self,
        address: SocketAddr,
        ask: &'a Ask,
    ) -> BoxFuture<'a, io::Result<hibernal_engine::Result<()>>> {
        let ask = async move {
            let request =
                Request::post("/").body(serde_json::to_vec(ask)?.into()).map_err(io::Error::other)?;
            let send = async { self.0.send(address, self.0.open(address).await?, request).await };
            let answer = send.await.map_err(|_| io::ErrorKind::HostUnreachable)?;
            let text = axum::body::to_bytes(Body::new(answer.into_body()), MAX_MESSAGE)
                .await
                .map_err(io::Error::other)?;
            Ok(serde_json::from_slice(&text)?)
        };
        ask.boxed()
    }
}
