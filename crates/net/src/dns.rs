//! The sandboxes' resolver. It passes queries to the host's, which may be at addresses closed to them.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use futures_util::future::select_ok;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::addresses::GATEWAY;
use crate::namespace::Namespace;

const PORT: u16 = 53;
const MAX_DATAGRAM: usize = 4096;
/// How long one resolver has before the next is asked as well.
const STAGGER: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(10);
const PENDING_PER_SANDBOX: usize = 64;
const PENDING: usize = 1024;

pub(crate) async fn serve(router: &Namespace, tasks: &mut JoinSet<()>) -> Result<()> {
    let bind = || {
        let (udp, tcp) =
            (std::net::UdpSocket::bind((GATEWAY, PORT))?, std::net::TcpListener::bind((GATEWAY, PORT))?);
        udp.set_nonblocking(true)?;
        tcp.set_nonblocking(true)?;
        Ok((UdpSocket::from_std(udp)?, TcpListener::from_std(tcp)?))
    };
    let (udp, tcp) = router.run(bind).await?;
    tasks.spawn(relay(Arc::new(udp), tcp));
    Ok(())
}

async fn relay(udp: Arc<UdpSocket>, tcp: TcpListener) {
    let mut pending = Pending::default();
    let mut buffer = vec![0; MAX_DATAGRAM];
    loop {
        tokio::select! {
            received = udp.recv_from(&mut buffer) => if let Ok((length, client)) = received {
                let (udp, query) = (udp.clone(), buffer[..length].to_vec());
                pending.spawn(client, async move {
                    udp.send_to(&ask_each(|server| exchange(server, &query)).await?, client).await.map(drop)
                });
            },
            accepted = tcp.accept() => if let Ok((mut socket, client)) = accepted {
                pending.spawn(client, async move {
                    let mut upstream = ask_each(TcpStream::connect).await?;
                    tokio::io::copy_bidirectional(&mut socket, &mut upstream).await.map(drop)
                });
            },
        }
    }
}

/// The queries under way. Those beyond a sandbox's share are dropped, and its resolver library asks again.
#[derive(Default)]
struct Pending {
    tasks: JoinSet<()>,
    /// Each query of a sandbox holds one reference.
    shares: HashMap<IpAddr, Weak<()>>,
}

impl Pending {
    fn spawn(&mut self, client: SocketAddr, query: impl Future<Output = io::Result<()>> + Send + 'static) {
        while self.tasks.try_join_next().is_some() {}
        let share = self.shares.entry(client.ip()).or_default();
        if share.strong_count() < PENDING_PER_SANDBOX && self.tasks.len() < PENDING {
            let held = share.upgrade().unwrap_or_default();
            *share = Arc::downgrade(&held);
            self.tasks.spawn(async move {
                drop(timeout(PATIENCE, query).await);
                drop(held);
            });
        }
    }
}

/// Returns the first success among the host's resolvers. They are read each time, as a VPN changes them.
async fn ask_each<T, F: Future<Output = io::Result<T>>>(ask: impl Fn(SocketAddr) -> F) -> io::Result<T> {
    let text = tokio::fs::read("/etc/resolv.conf").await.unwrap_or_default();
    let (config, _bad_lines) = resolv_conf::Config::parse_with_errors(&text);
    let attempts = config.get_nameservers_or_local().into_iter().zip(0..).map(|(server, turn)| {
        let attempt = ask(SocketAddr::new(server.into(), PORT));
        Box::pin(async move {
            if turn > 0 {
                sleep(STAGGER * turn).await;
            }
            attempt.await
        })
    });
    Ok(select_ok(attempts).await?.0)
}

async fn exchange(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(query).await?;
    let mut answer = Vec::with_capacity(MAX_DATAGRAM);
    socket.recv_buf(&mut answer).await?;
    Ok(answer)
}
