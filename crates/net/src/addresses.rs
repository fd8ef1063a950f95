//! The addresses that Hibernal uses, and those that sandboxes may not reach.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::str::FromStr;

pub use hibernal_protocol::{ADDRESS as SANDBOX, GATEWAY};
use ipnet::Ipv4Net;

/// How many sandboxes of one server can have a link at once.
pub const MAX_LINKS: u16 = 4096;

/// Everything that is not the public internet: "this network", private, carrier-grade NAT, loopback,
/// link-local, protocol assignments, benchmarking, multicast and reserved. The one single address is
/// Azure's host agent, the only cloud metadata service outside those ranges.
pub(crate) const PRIVATE: &str = "0.0.0.0/8, 10.0.0.0/8, 100.64.0.0/10, 127.0.0.0/8, 168.63.129.16/32, \
     169.254.0.0/16, 172.16.0.0/12, 192.0.0.0/24, 192.168.0.0/16, 198.18.0.0/15, 224.0.0.0/3";

/// The parts of that which an operator can open. The others hold loopback, the sandboxes themselves, and the clouds'
/// metadata services.
const OPENABLE: &str = "10.0.0.0/8, 100.64.0.0/10, 172.16.0.0/12, 192.168.0.0/16, 198.18.0.0/15";
/// Alibaba's, which lies in one of those.
pub(crate) const METADATA: Ipv4Addr = Ipv4Addr::new(100, 100, 100, 200);

fn ranges(list: &str) -> impl Iterator<Item = Ipv4Net> {
    list.split(", ").filter_map(|range| range.parse().ok())
}

/// Only an address of this host's can be bound.
fn is_own(address: IpAddr) -> bool {
    UdpSocket::bind((address, 0)).is_ok()
}

/// The same rule, for a connection that the host makes on a tenant's behalf.
pub fn is_public(address: IpAddr) -> bool {
    let is_routed = match address.to_canonical() {
        IpAddr::V4(address) => !ranges(PRIVATE).any(|range| range.contains(&address)),
        // Global unicast, without Teredo and 6to4, which carry IPv4 addresses.
        IpAddr::V6(address) => matches!(address.segments(), [0x2001, 1..=0xffff, ..] | [0x2003..0x4000, ..]),
    };
    is_routed && !is_own(address)
}

/// Those that the operator has opened to sandboxes. None overlaps another.
#[derive(Debug, Clone, Default)]
pub struct PrivateRanges(pub(crate) Vec<Ipv4Net>);

impl PrivateRanges {
    pub(crate) fn opens(&self, address: IpAddr) -> bool {
        matches!(address, IpAddr::V4(plain) if plain != METADATA && self.0.iter().any(|range| range.contains(&plain)))
            && !is_own(address)
    }
}

impl FromStr for PrivateRanges {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |entry: &str| {
            let range = entry.parse::<Ipv4Net>().or_else(|_| entry.parse::<Ipv4Addr>().map(Into::into)).ok();
            let range = range.filter(|range| ranges(OPENABLE).any(|whole| whole.contains(range)));
            range.ok_or_else(|| format!("{entry:?} is no address or range within {OPENABLE}"))
        };
        let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        Ok(Self(Ipv4Net::aggregate(&entries.map(parse).collect::<Result<_, _>>()?)))
    }
}

/// The address by which the router alone knows the sandbox in `slot`.
///
/// It lies in 240.0.0.0/4, and its halves have the same ones' complement sum as those of [`SANDBOX`]. So
/// swapping the two changes no checksum, not even in the packet that an ICMP error quotes.
pub(crate) fn alias(slot: u16) -> Ipv4Addr {
    let sandbox = SANDBOX.to_bits();
    let high = 0xf000 + u32::from(slot);
    Ipv4Addr::from_bits(high << 16 | ((sandbox >> 16) + (sandbox & 0xffff) + 0xffff - high))
}

/// Link-local pairs for the link between a host and a router, clear of those that clouds use.
pub(crate) fn transit_pairs() -> impl Iterator<Item = (Ipv4Addr, Ipv4Addr)> {
    (0..128)
        .map(|pair| (Ipv4Addr::new(169, 254, 87, 2 * pair), Ipv4Addr::new(169, 254, 87, 2 * pair + 1)))
        .skip(1)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn only_the_internet_is_public() {
        for address in ["203.0.113.99", "172.32.0.1", "2001:db8::1"] {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
        for address in
            ["127.0.0.1", "172.31.0.1", "169.254.9.8", "::1", "::ffff:10.0.0.1", "fd00::1", "2002:a00:1::"]
        {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
    }

    #[test]
    fn no_metadata_service_can_be_opened() {
        assert_eq!(ranges(PRIVATE).count(), PRIVATE.split(',').count());
        for text in ["0.0.0.0/0", "169.254.0.0/16", "168.63.129.16", "127.0.0.1", "10.0.0.0/7", "a.test"] {
            assert!(text.parse::<PrivateRanges>().is_err(), "{text}");
        }
        let opened: PrivateRanges = "100.64.0.0/10, 100.64.9.8,".parse().unwrap();
        assert!(opened.opens([100, 100, 100, 201].into()) && !opened.opens(METADATA.into()));
    }

    #[test]
    fn aliases_are_distinct_reserved_and_checksum_neutral() {
        let sum = |address: Ipv4Addr| ((address.to_bits() >> 16) + (address.to_bits() & 0xffff)) % 0xffff;
        let aliases: HashSet<_> = (0..MAX_LINKS).map(alias).collect();
        assert_eq!(aliases.len(), usize::from(MAX_LINKS));
        for alias in aliases {
            assert!(alias.octets()[0] >= 240 && !alias.is_broadcast(), "{alias}");
            assert_eq!(sum(alias), sum(SANDBOX), "{alias}");
        }
    }
}
