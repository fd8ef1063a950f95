//! Connections.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hibernal_engine::Engine;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::route::Routes;
use crate::{App, Config, body};

/// Further clients wait in the listener's queue.
const MAX_CONNECTIONS: usize = 8192;
/// Bounds a request's head, and what a connection buffers of a body.
const BUFFER: usize = 256 << 10;
/// The E2B Python SDK reuses a connection for 300 s, and does not retry a request that is lost on one.
const IDLE: Duration = Duration::from_secs(640);
const PROBE_AFTER: Duration = Duration::from_secs(60);
/// Streams never end by themselves, so a shutdown gives requests only this long.
const GRACE: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves until `stop` completes.
pub async fn serve(
    listener: TcpListener,
    engine: Arc<Engine>,
    config: Config,
    stop: impl Future<Output = ()>,
) {
    let routes = Arc::new(Routes::new(App { engine, config: Arc::new(config) }));
    let (connections, stopping) = (TaskTracker::new(), CancellationToken::new());
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let accept = async {
        while let Ok(place) = places.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((socket, peer)) => {
                    let connection = converse(socket, peer, routes.clone(), stopping.clone());
                    connections.spawn(async { (connection.await, place) });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    };
    tokio::select! {
        () = accept => {}
        () = stop => {}
    }
    drop(listener);
    stopping.cancel();
    connections.close();
    drop(tokio::time::timeout(GRACE, connections.wait()).await);
}

async fn converse(socket: TcpStream, peer: SocketAddr, routes: Arc<Routes>, stopping: CancellationToken) {
    // These fail only on a socket that is dead already.
    drop(socket.set_nodelay(true));
    let _ = sockopt::set_socket_keepalive(&socket, true).and(sockopt::set_tcp_keepidle(&socket, PROBE_AFTER));
    let service = service_fn(|request: hyper::Request<_>| {
        let routes = routes.clone();
        async move { Ok::<_, Infallible>(routes.answer(request.map(body::lingering), peer).await) }
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE)
        .max_buf_size(BUFFER)
        .preserve_header_case(true)
        .serve_connection(TokioIo::new(socket), service)
        .with_upgrades();
    let mut connection = std::pin::pin!(connection);
    if stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        drop(connection.await);
    }
}
