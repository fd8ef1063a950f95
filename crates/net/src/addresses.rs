//! The addresses that Hibernal uses, and those that sandboxes may not reach.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};

/// What every sandbox sees as its own address and as its gateway and resolver. RFC 7335 sets this range
/// aside for translation inside one host, so it collides with no real network.
pub const SANDBOX: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
pub(crate) const PREFIX: u8 = 29;

/// How many sandboxes of one server can have a link at once.
pub const MAX_LINKS: u16 = 4096;

/// Everything that is not the public internet: "this network", private, carrier-grade NAT, loopback,
/// link-local, protocol assignments, benchmarking, multicast and reserved. The one single address is
/// Azure's host agent, the only cloud metadata service outside those ranges.
pub(crate) const PRIVATE: &str = "0.0.0.0/8, 10.0.0.0/8, 100.64.0.0/10, 127.0.0.0/8, 168.63.129.16, \
     169.254.0.0/16, 172.16.0.0/12, 192.0.0.0/24, 192.168.0.0/16, 198.18.0.0/15, 224.0.0.0/3";

/// The same rule, for a connection that the host makes on a tenant's behalf.
pub fn is_public(address: IpAddr) -> bool {
    let is_routed = match address.to_canonical() {
        IpAddr::V4(address) => !PRIVATE.split(", ").any(|range| {
            let (first, prefix) = range.split_once('/').unwrap_or((range, "32"));
            let parsed = first.parse::<Ipv4Addr>().ok().zip(prefix.parse::<u32>().ok());
            parsed
                .is_none_or(|(first, prefix)| (first.to_bits() ^ address.to_bits()).leading_zeros() >= prefix)
        }),
        // Global unicast, without Teredo and 6to4, which carry IPv4 addresses.
        IpAddr::V6(address) => matches!(address.segments(), [0x2001, 1..=0xffff, ..] | [0x2003..0x4000, ..]),
    };
    // Only an address of this host's can be bound.
    is_routed && UdpSocket::bind((address, 0)).is_err()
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
