//! Telling of what was denied: the kernel's log of refused packets, and a limit on how much is told.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::link::Links;
use crate::namespace::Namespace;

pub(crate) const LOG_GROUP: u16 = 1;
/// A sandbox may have this many told at once, and then one in each period.
const BURST: u32 = 30;
const PERIOD: Duration = Duration::from_secs(60);
/// The headers of netlink and of netfilter.
const HEADERS: usize = 20;

#[derive(Debug)]
pub struct Denial {
    pub owner: String,
    pub detail: String,
}

#[derive(Debug, Default)]
pub(crate) struct Throttle {
    /// What was told in the last period.
    recent: HashMap<String, Instant>,
    /// When the whole burst is available again.
    rested_at: Option<Instant>,
    untold: u64,
}

impl Throttle {
    pub(crate) fn admit(&mut self, what: String) -> Option<String> {
        let now = Instant::now();
        self.recent.retain(|_, at| now - *at < PERIOD);
        if self.recent.contains_key(&what) {
            return None;
        }
        let rested_at = self.rested_at.map_or(now, |at| at.max(now)) + PERIOD;
        if rested_at - now > PERIOD * BURST {
            self.untold += 1;
            return None;
        }
        self.rested_at = Some(rested_at);
        self.recent.insert(what.clone(), now);
        Some(match std::mem::take(&mut self.untold) {
            0 => what,
            count => format!("{what}, after {count} that are not listed"),
        })
    }
}

pub(crate) async fn follow(
    router: &Namespace,
    links: Arc<Links>,
) -> Result<impl Future<Output = ()> + use<>> {
    // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it lives.
    let socket =
        unsafe { AsyncFd::register_with_interest(router.run(subscribe).await?, Interest::READABLE) }?;
    Ok(async move {
        let mut buffer = vec![0; 16 << 10];
        loop {
            let receive =
                |socket: &OwnedFd| Ok(rustix::net::recv(socket, &mut buffer[..], RecvFlags::DONTWAIT)?.0);
            // The only error is an overflow, after which the log goes on.
            let length = socket.async_io(Interest::READABLE, receive).await.unwrap_or_default();
            if let Some((source, what)) = payload(&buffer[..length]).and_then(describe)
                && let Some(client) = links.find(source.into())
            {
                client.report(what);
            }
        }
    })
}

/// Asks for the start of each packet, in a message of its own.
fn subscribe() -> Result<OwnedFd> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::NETFILTER),
    )?;
    let attribute = |kind: i32, value: &[u8]| {
        let mut bytes =
            [&(4 + value.len() as u16).to_ne_bytes()[..], &(kind as u16).to_ne_bytes(), value].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    };
    let attributes = [
        attribute(libc::NFULA_CFG_CMD, &[libc::NFULNL_CFG_CMD_BIND as u8]),
        attribute(libc::NFULA_CFG_MODE, &[0, 0, 0, 64, libc::NFULNL_COPY_PACKET as u8, 0]),
        attribute(libc::NFULA_CFG_QTHRESH, &1u32.to_be_bytes()),
    ]
    .concat();
    let request = [
        &((HEADERS + attributes.len()) as u32).to_ne_bytes()[..],
        &((libc::NFNL_SUBSYS_ULOG << 8 | libc::NFULNL_MSG_CONFIG) as u16).to_ne_bytes(),
        &((libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16).to_ne_bytes(),
        &[0; 10],
        &LOG_GROUP.to_be_bytes(),
        &attributes,
    ];
    rustix::net::send(&socket, &request.concat(), SendFlags::empty())?;
    let mut answer = [0; HEADERS];
    rustix::net::recv(&socket, &mut answer, RecvFlags::empty())?;
    let [_, _, _, _, kind, .., a, b, c, d] = answer;
    // A packet's message may come first, and shows success as well.
    let code = if i32::from(kind) == libc::NLMSG_ERROR { -i32::from_ne_bytes([a, b, c, d]) } else { 0 };
    ensure!(code == 0, std::io::Error::from_raw_os_error(code));
    Ok(socket)
}

fn payload(message: &[u8]) -> Option<&[u8]> {
    let mut rest = message.get(HEADERS..)?;
    loop {
        let [a, b, c, d] = *rest.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = rest.get(4..length)?;
        if i32::from(u16::from_ne_bytes([c, d])) == libc::NFULA_PAYLOAD {
            return Some(value);
        }
        rest = rest.get(length.next_multiple_of(4)..)?;
    }
}

/// The source of an IPv4 packet, and where it was going.
fn describe(packet: &[u8]) -> Option<(Ipv4Addr, String)> {
    let address = |at: usize| Some(Ipv4Addr::from(*packet.get(at..)?.first_chunk::<4>()?));
    let (source, to) = (address(12)?, address(16)?);
    let port =
        || Some(u16::from_be_bytes(*packet.get(usize::from(packet[0] & 0xf) * 4 + 2..)?.first_chunk()?));
    let what = match i32::from(packet[9]) {
        libc::IPPROTO_TCP => format!("tcp {to}:{}", port()?),
        libc::IPPROTO_UDP => format!("udp {to}:{}", port()?),
        libc::IPPROTO_ICMP => format!("icmp {to}"),
        other => format!("protocol {other} {to}"),
    };
    Some((source, what))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_and_floods_are_not_told_but_floods_are_counted() {
        let mut throttle = Throttle::default();
        let told = (0..200).filter_map(|number| throttle.admit(format!("tcp {}", number / 2))).count();
        assert_eq!(told, BURST as usize);
        throttle.rested_at = None;
        assert_eq!(throttle.admit("last".into()).unwrap(), "last, after 140 that are not listed");
    }
}
