//! `hibernal serve`.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use hibernal_api::{Audience, Listener};
use hibernal_engine::{Engine, Parting, once_released};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};

use crate::client::URL_FILE;
use crate::config::Config;

const BACKLOG: u32 = 4096;

pub(crate) fn run(config: Config) -> Result<()> {
    #[cfg(target_env = "gnu")]
    give_memory_back()?;
    serve(config)
}

/// Each of glibc's arenas keeps what has been freed in it, and the buffers of one save come to 70 MiB. With a single arena
/// the next save or restore uses them again, whichever thread it runs on.
#[cfg(target_env = "gnu")]
fn give_memory_back() -> io::Result<()> {
    // SAFETY: it takes no pointer, and no other thread has started.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    let trim = || loop {
        std::thread::sleep(std::time::Duration::from_mins(1));
        // SAFETY: it takes no pointer, and locks what it works on.
        unsafe { libc::malloc_trim(0) };
    };
    std::thread::Builder::new().spawn(trim).map(drop)
}

#[tokio::main]
async fn serve(config: Config) -> Result<()> {
    config.log.start();
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (mut rest, mut parting) = (signal(SignalKind::user_defined1())?, Parting::LeaveRunning);
    let bind =
        async |address: &str| listen(address).await.with_context(|| format!("cannot listen on {address}"));
    let mut listeners = vec![Listener { socket: bind(&config.listen).await?, audience: Audience::Plain }];
    let (mut address, mut secure) = (listeners[0].socket.local_addr()?, None);
    if let Some((address, certificate)) = config.tls {
        let socket = bind(&address).await?;
        secure = Some(socket.local_addr()?);
        listeners.push(Listener { socket, audience: Audience::Secure(certificate.into()) });
    }
    if !address.ip().is_loopback() {
        tracing::warn!("{address} has no TLS, so keys that are sent to it can be read on the way");
    }
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let url_file = config.engine.data_directory.join(URL_FILE);
    let for_nodes = match &config.engine.cluster {
        Some(cluster) => Some(bind(&cluster.address.to_string()).await?),
        None => None,
    };
    let engine = Engine::open(config.engine).await?;
    if let Some((socket, peering)) = for_nodes.zip(engine.peering()) {
        listeners.push(Listener { socket, audience: Audience::Nodes(peering.tls) });
        tokio::spawn(exit_if_dismissed(engine.clone()));
    }
    // On a full disk the server must still start, so that sandboxes can be removed.
    let url = format!("http://{address}\n");
    if std::fs::read_to_string(&url_file).ok().as_ref() != Some(&url)
        && let Err(error) = std::fs::write(&url_file, url)
    {
        tracing::warn!("cannot write {}, so clients need HIBERNAL_URL: {error}", url_file.display());
    }

    secure.inspect(|address| tracing::info!("serving TLS on {address}"));
    tracing::info!("listening on http://{address}; \"hibernal env\" prints what clients need");
    tracing::info!("the console is at http://{address}/console");
    sd_notify::notify(&[sd_notify::NotifyState::Ready])
        .context("cannot tell systemd that the server is ready")?;
    let domain = config.domain.unwrap_or_else(|| format!("localhost:{}", secure.unwrap_or(address).port()));
    let stop = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = rest.recv() => parting = Parting::Hibernate,
        }
        let fate = match parting {
            _ if engine.peering().is_some() => "go to other nodes",
            Parting::Hibernate => "are hibernated",
            Parting::LeaveRunning => "keep running",
        };
        tracing::info!("shutting down; sandboxes {fate}");
        engine.drain().await;
    };
    let api = hibernal_api::Config {
        domain,
        is_secure: secure.is_some() || config.behind_tls,
        is_behind_tls: config.behind_tls,
        header_timeout: config.header_timeout,
        e2b_persist: config.e2b_persist,
    };
    hibernal_api::serve(listeners, engine.clone(), api, stop).await;
    if let Err(error) = engine.shutdown(parting).await {
        tracing::error!("cannot shut down cleanly, so the next start will finish what is left: {error:#}");
        std::process::exit(1);
    }
    Ok(())
}

async fn exit_if_dismissed(engine: Arc<Engine>) {
    engine.dismissed().await;
    tracing::warn!("this node has lost its Lease, and has to join the cluster again");
    std::process::exit(1);
}

async fn listen(address: &str) -> Result<TcpListener> {
    let found =
        tokio::net::lookup_host(address).await.context(r#"an address looks like "127.0.0.1:8700""#)?;
    let address = found.min_by_key(SocketAddr::is_ipv6).context("the name has no address")?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    let is_held = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    once_released("the port", || socket.bind(address), is_held)?;
    Ok(socket.listen(BACKLOG)?)
}
