//! Connections.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hibernal_engine::Engine;
use hibernal_engine::tls::Mutual;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::access::Pass;
use crate::route::{Peer, Routes};
use crate::tls::{Certificate, HTTP2};
use crate::{App, Config, body};

/// For each listener. Further clients wait in its queue.
const MAX_CONNECTIONS: usize = 8192;
/// Bounds a request's head, and what a connection or a stream buffers of a body.
const BUFFER: u32 = 256 << 10;
const STREAMS: u32 = 256;
/// Uploads that a sandbox does not read hold their part of this, so it is many times one stream's.
const CONNECTION_WINDOW: u32 = 16 << 20;
/// The E2B Python SDK reuses a connection for 300 s, and does not retry a request that is lost on one.
const IDLE: Duration = Duration::from_secs(640);
const PROBE_AFTER: Duration = Duration::from_secs(60);
/// Streams never end by themselves, so a connection that is to close gives requests only this long.
const GRACE: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Listener {
    pub socket: TcpListener,
    pub audience: Audience,
}

#[derive(Debug, Clone)]
pub enum Audience {
    Plain,
    Secure(Arc<Certificate>),
    /// The other nodes of a cluster.
    Nodes(Mutual),
}

pub(crate) fn tune(socket: &TcpStream) {
    // These fail only on a socket that is dead already.
    drop(socket.set_nodelay(true));
    let _ = sockopt::set_socket_keepalive(socket, true).and(sockopt::set_tcp_keepidle(socket, PROBE_AFTER));
}

/// Serves until `stop` completes.
pub async fn serve(
    listeners: Vec<Listener>,
    engine: Arc<Engine>,
    config: Config,
    stop: impl Future<Output = ()>,
) {
    let (patience, is_behind_tls) = (config.header_timeout, config.is_behind_tls);
    let routes = Arc::new(Routes::new(App { engine, config: Arc::new(config) }));
    let (connections, stopping) = (TaskTracker::new(), CancellationToken::new());
    let accept = async |Listener { socket, audience }| {
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(place) = places.clone().acquire_owned().await {
            match socket.accept().await {
                Ok((socket, address)) => {
                    let connection = Connection {
                        peer: Peer {
                            address,
                            is_secure: is_behind_tls || matches!(audience, Audience::Secure(_)),
                        },
                        is_node: matches!(audience, Audience::Nodes(_)),
                        routes: routes.clone(),
                        stopping: stopping.clone(),
                        trial_ends: Instant::now() + patience,
                    };
                    let served = connection.open(socket, audience.clone());
                    connections.spawn(async { (served.await, place) });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    };
    tokio::select! {
        _ = futures_util::future::join_all(listeners.into_iter().map(accept)) => {}
        () = stop => {}
    }
    stopping.cancel();
    connections.close();
    connections.wait().await;
}

struct Connection {
    peer: Peer,
    is_node: bool,
    routes: Arc<Routes>,
    stopping: CancellationToken,
    /// It is closed then, unless one of its requests has been let in. So strangers cannot hold the places.
    trial_ends: Instant,
}

impl Connection {
    async fn open(self, socket: TcpStream, audience: Audience) {
        tune(&socket);
        let config = match audience {
            Audience::Plain => return self.converse(socket, false).await,
            Audience::Secure(certificate) => tokio::task::spawn_blocking(move || certificate.current()).await,
            Audience::Nodes(tls) => Ok(tls.server),
        };
        let handshake = async {
            let config = config?;
            tokio::time::timeout_at(self.trial_ends, TlsAcceptor::from(config).accept(socket)).await?
        };
        if let Some(Ok(stream)) = self.stopping.run_until_cancelled(handshake).await {
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(HTTP2.as_bytes());
            self.converse(stream, is_http2).await;
        }
    }

    async fn converse(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, is_http2: bool) {
        let (first, Self { peer, is_node, routes, stopping, trial_ends }) = (Pass::default(), self);
        let service = service_fn(|request: hyper::Request<_>| {
            let (routes, pass) = (routes.clone(), first.another());
            async move {
                Ok::<_, Infallible>(routes.answer(request.map(body::lingering), peer, is_node, pass).await)
            }
        });
        let disused = first.disused(trial_ends, IDLE);
        // hyper's two kinds of connection share no trait.
        macro_rules! drive {
            ($connection:expr) => {{
                let mut connection = std::pin::pin!($connection);
                tokio::select! {
                    _ = connection.as_mut() => return,
                    _ = stopping.run_until_cancelled(disused) => connection.as_mut().graceful_shutdown(),
                }
                // A request that was arriving just then may yet be let in.
                if tokio::time::timeout(GRACE, connection.as_mut()).await.is_err() && first.is_busy() {
                    stopping.run_until_cancelled(connection).await;
                }
            }};
        }
        if is_http2 {
            let mut http = http2::Builder::new(TokioExecutor::new());
            http.timer(TokioTimer::new()).max_concurrent_streams(STREAMS).max_header_list_size(BUFFER);
            http.initial_stream_window_size(BUFFER).initial_connection_window_size(CONNECTION_WINDOW);
            drive!(http.serve_connection(TokioIo::new(stream), service));
        } else {
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(BUFFER as usize);
            drive!(
                http.preserve_header_case(true)
                    .serve_connection(TokioIo::new(stream), service)
                    .with_upgrades()
            );
        }
    }
}
