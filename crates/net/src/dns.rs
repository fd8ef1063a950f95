//! The sandboxes' resolver. It passes on to the host's, which may be at addresses closed to them, the queries that a
//! sandbox's rules allow, and notes which names the addresses in the answers have.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::select_ok;
use hibernal_catalog::model::host_name;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, QTYPE, Question, RCODE, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::addresses::GATEWAY;
use crate::link::{Client, Links, PENDING_QUERIES};
use crate::namespace::Namespace;

const PORT: u16 = 53;
const MAX_DATAGRAM: usize = 4096;
const HEADER: usize = 12;
/// How long one resolver has before the next is asked as well.
const STAGGER: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(10);
/// Beyond this many queries in all, each sandbox still has a few.
const PENDING: usize = 1024;
const ASSURED: usize = 2;

#[derive(Clone, Copy)]
enum Transport {
    Datagram,
    Stream,
}

pub(crate) async fn serve(router: &Namespace, links: Arc<Links>) -> Result<impl Future<Output = ()> + use<>> {
    let bind = || {
        let (udp, tcp) =
            (std::net::UdpSocket::bind((GATEWAY, PORT))?, std::net::TcpListener::bind((GATEWAY, PORT))?);
        udp.set_nonblocking(true)?;
        tcp.set_nonblocking(true)?;
        Ok((UdpSocket::from_std(udp)?, TcpListener::from_std(tcp)?))
    };
    let (udp, tcp) = router.run(bind).await?;
    Ok(relay(Arc::new(udp), tcp, links))
}

async fn relay(udp: Arc<UdpSocket>, tcp: TcpListener, links: Arc<Links>) {
    let (mut pending, mut buffer) = (JoinSet::new(), vec![0; MAX_DATAGRAM]);
    loop {
        tokio::select! {
            received = udp.recv_from(&mut buffer) => if let Ok((length, source)) = received {
                let (udp, query) = (udp.clone(), buffer[..length].to_vec());
                spawn(&mut pending, links.find(source.ip()), |client| async move {
                    udp.send_to(&answer(&client, &query, Transport::Datagram).await?, source).await.map(drop)
                });
            },
            accepted = tcp.accept() => if let Ok((mut socket, source)) = accepted {
                spawn(&mut pending, links.find(source.ip()), |client| async move {
                    loop {
                        let query = receive(&mut socket).await?;
                        send(&mut socket, &answer(&client, &query, Transport::Stream).await?).await?;
                    }
                });
            },
        }
    }
}

/// Queries beyond a sandbox's share are dropped, and its resolver library asks again.
fn spawn<F>(pending: &mut JoinSet<()>, client: Option<Arc<Client>>, query: impl FnOnce(Arc<Client>) -> F)
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    while pending.try_join_next().is_some() {}
    let is_modest = |client: &Client| PENDING_QUERIES - client.queries.available_permits() < ASSURED;
    if let Some(client) = client.filter(|client| pending.len() < PENDING || is_modest(client))
        && let Ok(place) = client.queries.clone().try_acquire_owned()
    {
        let query = timeout(PATIENCE, query(client));
        pending.spawn(async move { drop((query.await, place)) });
    }
}

async fn answer(client: &Client, query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    let (rules, bounds) = (client.rules(), &client.bounds);
    // Only a name can tell apart what this one resolves and what it does not.
    if !rules.has_names(bounds) && rules.resolves(bounds, "") {
        return ask(query, transport).await;
    }
    let asked = Packet::parse(query).map_err(io::Error::other)?;
    let [question] = &asked.questions[..] else { return Err(io::ErrorKind::InvalidData.into()) };
    let given = question.qname.to_string();
    let Some(name) = host_name(&given).filter(|name| rules.resolves(bounds, name)) else {
        client.report(format!("dns {}", given.escape_default()));
        let mut refusal = Packet::new_reply(asked.id());
        refusal.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        (*refusal.rcode_mut(), refusal.questions) = (RCODE::NameError, asked.questions);
        return refusal.build_bytes_vec().map_err(io::Error::other);
    };
    let (mut reply, _) = look_up(client, &name, question.qtype, transport).await?;
    // The client looks for its own id, and for the name in its own case.
    for part in [0..2, HEADER..HEADER + name.len() + 2] {
        if let (Some(to), Some(from)) = (reply.get_mut(part.clone()), query.get(part)) {
            to.copy_from_slice(from);
        }
    }
    Ok(reply)
}

/// The query is made anew, so that nothing of the sandbox's but the name and the type leaves in it.
async fn look_up(
    client: &Client,
    name: &str,
    kind: QTYPE,
    transport: Transport,
) -> io::Result<(Vec<u8>, Vec<Ipv4Addr>)> {
    let mut query = Packet::new_query(rand::random());
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(Name::new_unchecked(name), kind, CLASS::IN.into(), false));
    let reply = ask(&query.build_bytes_vec().map_err(io::Error::other)?, transport).await?;
    let records =
        Packet::parse(&reply).ok().filter(|reply| reply.id() == query.id()).map(|reply| reply.answers);
    // Those at the end of a chain of aliases count as the name's own.
    let addresses = records.into_iter().flatten().filter_map(|record| match record.rdata {
        RData::A(found) => Some(Ipv4Addr::from_bits(found.address)),
        _ => None,
    });
    let addresses = addresses.inspect(|address| client.learn(*address, name)).collect();
    Ok((reply, addresses))
}

/// As if the sandbox had asked. There are none if the lookup fails, or is one that the sandbox may not make.
pub(crate) async fn addresses_of(client: &Client, name: &str) -> Vec<Ipv4Addr> {
    if !client.rules().resolves(&client.bounds, name) {
        return Vec::new();
    }
    for transport in [Transport::Datagram, Transport::Stream] {
        match timeout(PATIENCE, look_up(client, name, TYPE::A.into(), transport)).await {
            Ok(Ok((reply, _)))
                if Packet::parse(&reply).is_ok_and(|it| it.has_flags(PacketFlag::TRUNCATION)) => {}
            Ok(Ok((_, addresses))) => return addresses,
            _ => break,
        }
    }
    Vec::new()
}

/// Returns the first answer among the host's resolvers. They are read each time, as a VPN changes them.
async fn ask(query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    let text = tokio::fs::read("/etc/resolv.conf").await.unwrap_or_default();
    let (config, _bad_lines) = resolv_conf::Config::parse_with_errors(&text);
    let attempts = config.get_nameservers_or_local().into_iter().zip(0..).map(|(server, turn)| {
        Box::pin(async move {
            if turn > 0 {
                sleep(STAGGER * turn).await;
            }
            exchange(SocketAddr::new(server.into(), PORT), query, transport).await
        })
    });
    Ok(select_ok(attempts).await?.0)
}

async fn exchange(server: SocketAddr, query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    if let Transport::Stream = transport {
        let mut socket = TcpStream::connect(server).await?;
        send(&mut socket, query).await?;
        return receive(&mut socket).await;
    }
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(query).await?;
    let mut answer = Vec::with_capacity(MAX_DATAGRAM);
    socket.recv_buf(&mut answer).await?;
    Ok(answer)
}

async fn send(socket: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    socket.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}

async fn receive(socket: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; socket.read_u16().await?.into()];
    socket.read_exact(&mut message).await.map(|_| message)
}
