//! The proxy to which the router hands the TCP connections that it cannot decide or carry itself.
//!
//! A name that a connection claims, in a TLS hello or an HTTP request, opens only that name's own addresses. One that
//! claims none goes by the names under which the sandbox has looked its address up.

mod authority;
mod intercept;
mod sniff;
mod upstream;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::StreamExt;
use rustix::net::sockopt;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;

pub use self::authority::Authority;
pub use self::intercept::Injector;
use self::sniff::Opening;
pub use self::upstream::Upstream;
use self::upstream::{Route, Stream};
use crate::link::{Client, Links};
use crate::namespace::Namespace;
use crate::{GATEWAY, Rules, dns};

pub(crate) const PORT: u16 = 3128;
pub(crate) const HTTPS: u16 = 443;
const HTTP: u16 = 80;
const BACKLOG: u32 = 4096;
const BUFFER: usize = 64 << 10;
const PARALLEL_LOOKUPS: usize = 16;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const PROBE_AFTER: Duration = Duration::from_secs(60);
/// For a client's first bytes, on the ports where the client always speaks first, and on the others.
const WEB_PATIENCE: Duration = Duration::from_secs(30);
const OTHER_PATIENCE: Duration = Duration::from_millis(500);

pub(crate) async fn serve(router: &Namespace, links: Arc<Links>) -> Result<impl Future<Output = ()> + use<>> {
    let listen = || {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((GATEWAY, PORT).into())?;
        Ok(socket.listen(BACKLOG)?)
    };
    Ok(accept(router.run(listen).await?, links))
}

async fn accept(listener: TcpListener, links: Arc<Links>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((socket, source)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        // Unless it ends well, the sandbox sees a reset, which nothing takes for the end of the data.
        let _ = sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
        if let (Some(client), Ok(to)) = (links.find(source.ip()), sockopt::ip_original_dst(&socket)) {
            match client.connections.clone().try_acquire_owned() {
                Ok(place) => {
                    drop(connections.spawn(async move { drop((carry(client, socket, to).await, place)) }))
                }
                Err(_) => client.report(format!("tcp {to}, as too many connections are open")),
            }
        }
    }
}

/// These fail only on a socket that is dead already.
fn tune(socket: &TcpStream) {
    drop(socket.set_nodelay(true));
    let _ = sockopt::set_socket_keepalive(socket, true).and(sockopt::set_tcp_keepidle(socket, PROBE_AFTER));
}

/// Where a connection may go.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Permit {
    to: SocketAddrV4,
    name: Option<String>,
}

struct Judge<'a> {
    client: &'a Arc<Client>,
    rules: &'a Rules,
}

impl Judge<'_> {
    fn permit(&self, to: SocketAddrV4, name: Option<&str>) -> Option<Permit> {
        let bounds = &self.client.bounds;
        let is_allowed = self.rules.allows(bounds, to, name) && bounds.may_dial((*to.ip()).into());
        is_allowed.then(|| Permit { to, name: name.map(Into::into) })
    }

    fn by_address(&self, to: SocketAddrV4) -> Option<Permit> {
        match &self.client.names_of(*to.ip())[..] {
            [] => self.permit(to, None),
            names => names.iter().find_map(|name| self.permit(to, Some(name))),
        }
    }

    /// A process may have looked the address up before a sleep, a fork, or a restart of the server.
    async fn by_address_afresh(&self, to: SocketAddrV4) -> Option<Permit> {
        let patterns = self.rules.policy.names().chain(self.client.bounds.ceiling.names());
        let names = patterns.filter_map(|(pattern, _)| pattern.exact());
        let lookups = names.filter(|name| self.permit(to, Some(name)).is_some());
        let lookups: Vec<_> = lookups.map(|name| dns::addresses_of(self.client, name)).collect();
        futures_util::stream::iter(lookups).buffer_unordered(PARALLEL_LOOKUPS).count().await;
        self.by_address(to)
    }

    async fn by_name(&self, to: SocketAddrV4, name: &str) -> Option<Permit> {
        let claimed = self.permit(to, Some(name))?;
        let is_own = self.client.names_of(*to.ip()).iter().any(|known| known == name);
        if is_own || self.permit(to, None).is_some() {
            return Some(claimed);
        }
        let mut own: Vec<Ipv4Addr> = dns::addresses_of(self.client, name).await;
        own.sort_by_key(|address| address != to.ip());
        own.into_iter().find_map(|address| self.permit(SocketAddrV4::new(address, to.port()), Some(name)))
    }

    fn route(&self, permit: &Permit) -> Route {
        let names = self.client.names_of(*permit.to.ip());
        Route {
            to: permit.to,
            name: permit.name.clone().filter(|name| names.contains(name)),
            own: self.rules.upstream.clone(),
            client: self.client.clone(),
        }
    }
}

async fn carry(client: Arc<Client>, mut socket: TcpStream, to: SocketAddrV4) -> Result<()> {
    tune(&socket);
    let mut changes = client.rules.clone();
    let rules = changes.borrow_and_update().clone();
    let judge = Judge { client: &client, rules: &rules };

    // Where the server may speak first, it has to be dialled before the client has said a word.
    let is_web = [HTTP, HTTPS].contains(&to.port());
    let mut early = None;
    if let Some(permit) = judge.by_address(to).filter(|_| !is_web) {
        early = Some(BufReader::new(judge.route(&permit).dial().await?));
    }
    let opening = match &mut early {
        Some(server) => tokio::select! {
            biased;
            _ = async { socket.peek(&mut [0]).await } => sniff::read(&mut socket, OTHER_PATIENCE).await?,
            _ = server.fill_buf() => Opening::default(),
        },
        None => sniff::read(&mut socket, if is_web { WEB_PATIENCE } else { OTHER_PATIENCE }).await?,
    };
    let permit = match (&opening.name, judge.by_address(to)) {
        (Some(name), _) => judge.by_name(to, name).await,
        (None, None) => judge.by_address_afresh(to).await,
        (None, known) => known,
    };
    let Some(permit) = permit else {
        let name = opening.name.map(|name| format!(" for {name}")).unwrap_or_default();
        client.report(format!("tcp {to}{name}"));
        return Ok(());
    };

    let (route, early) = (judge.route(&permit), early.filter(|_| permit.to == to));
    let secured = opening.name.as_deref().filter(|_| opening.is_tls && to.port() == HTTPS);
    let authority =
        secured.zip(rules.injector.as_ref()).and_then(|(name, injector)| injector.authority_for(name));
    let pass = async {
        if let Some((name, authority)) = secured.zip(authority) {
            sockopt::set_socket_linger(&socket, None)?;
            let (incoming, outgoing) = socket.into_split();
            let whole = tokio::io::join(std::io::Cursor::new(opening.bytes).chain(incoming), outgoing);
            return intercept::serve(whole, name, &authority, client.clone(), route).await;
        }
        let mut server: Box<dyn Stream> = match early {
            Some(server) => Box::new(server),
            None => route.dial().await?,
        };
        server.write_all(&opening.bytes).await?;
        server.flush().await?;
        tokio::io::copy_bidirectional_with_sizes(&mut socket, &mut server, BUFFER, BUFFER).await?;
        Ok(sockopt::set_socket_linger(&socket, None)?)
    };
    let is_outdated = |now: &Arc<Rules>| {
        !now.allows(&client.bounds, permit.to, permit.name.as_deref()) || now.upstream != rules.upstream
    };
    tokio::select! {
        ended = pass => ended,
        _ = async { changes.wait_for(is_outdated).await.map(drop) } => Ok(()),
    }
}
