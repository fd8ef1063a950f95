//! Gives a VM the link that a container is given. A netlink library would double the size of every guest.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use hibernal_protocol::{ADDRESS, GATEWAY, PREFIX};
use libc::{__c_anonymous_ifr_ifru as Setting, c_char, c_short};
use rustix::net::{AddressFamily, SocketType};

pub(super) fn bring_up() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let set = |link: &str, request, ifr_ifru| {
        let ifr_name = std::array::from_fn(|at| link.as_bytes().get(at).map_or(0, |byte| *byte as c_char));
        ioctl(&socket, request, &mut libc::ifreq { ifr_name, ifr_ifru })
    };
    let mask = Ipv4Addr::from_bits(u32::MAX << (32 - PREFIX));
    set("lo", libc::SIOCSIFFLAGS, Setting { ifru_flags: libc::IFF_UP as c_short })?;
    set("eth0", libc::SIOCSIFADDR, Setting { ifru_addr: address(ADDRESS) })?;
    set("eth0", libc::SIOCSIFNETMASK, Setting { ifru_netmask: address(mask) })?;
    set("eth0", libc::SIOCSIFFLAGS, Setting { ifru_flags: (libc::IFF_UP | libc::IFF_NOARP) as c_short })?;
    // SAFETY: it holds only numbers, and a pointer that may be null.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    (route.rt_dst, route.rt_genmask) = (address(Ipv4Addr::UNSPECIFIED), address(Ipv4Addr::UNSPECIFIED));
    (route.rt_gateway, route.rt_flags) = (address(GATEWAY), libc::RTF_UP | libc::RTF_GATEWAY);
    ioctl(&socket, libc::SIOCADDRT, &mut route)
}

/// After two bytes for the port.
fn address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as c_char));
    libc::sockaddr { sa_family: libc::AF_INET as _, sa_data }
}

fn ioctl<T>(socket: &OwnedFd, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
    // SAFETY: each caller passes the structure that its request takes.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), request, std::ptr::from_mut(argument)) };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
