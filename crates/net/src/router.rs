//! The namespace between the sandboxes and the host, and the links into it.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::TryStreamExt;
use hibernal_protocol::{Isolation, MAC, PREFIX, TAP};
use rtnetlink::packet_route::address::AddressAttribute;
use rtnetlink::packet_route::link::{InfoData, InfoVeth, LinkAttribute};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};

use crate::addresses::{self, GATEWAY, MAX_LINKS, METADATA, PRIVATE, PrivateRanges, SANDBOX};
use crate::chains::{PASS, TO_PROXY};
use crate::denials::LOG_GROUP;
use crate::namespace::{self, Namespace};
use crate::{nft, proxy};

const UPLINK: &str = "uplink";
const ADDRESS_CHECK: Duration = Duration::from_secs(5);
const LOOPBACK: u32 = 1;
/// All namespaces share the connection table.
const CONNECTIONS_PER_SANDBOX: u32 = 8192;

/// A new namespace copies the host's IPv4 settings, so those that matter are all set.
const SYSCTLS: [(&str, &str); 4] = [
    ("ipv4/ip_forward", "1"),
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv4/conf/all/accept_source_route", "0"),
];

#[derive(Debug)]
pub(crate) struct Router {
    path: PathBuf,
    host_link: String,
    namespace: Namespace,
    netlink: Handle,
    /// Slots are taken in turn, so that one is not reused while connections of its last sandbox linger.
    next_slot: AtomicU16,
}

/// The router's end of a sandbox's link.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Plug {
    pub(crate) slot: u16,
    index: u32,
}

impl Router {
    pub(crate) async fn open(path: &Path, host_link: &str, opened: &PrivateRanges) -> Result<Self> {
        let namespace = Namespace::pinned_at(path).await?;
        let own = addresses_of(&namespace::netlink()?).await?;
        let script = format!("{}\n{}", rules(opened), refuse_host(&own));
        namespace.run(move || configure(&script)).await?;
        let netlink = namespace.netlink().await?;
        netlink.link().set(LinkUnspec::new_with_index(LOOPBACK).up().build()).execute().await?;
        netlink.address().add(LOOPBACK, GATEWAY.into(), 32).replace().execute().await?;
        let router =
            Self { path: path.into(), host_link: host_link.into(), namespace, netlink, next_slot: 0.into() };
        router.connect_to_host().await.context("cannot link the router to the host")?;
        Ok(router)
    }

    pub(crate) fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    async fn connect_to_host(&self) -> Result<()> {
        let host = namespace::netlink()?;
        // The default route is made last, so a router that has one is complete.
        let routes = self.netlink.route().get(RouteMessageBuilder::<Ipv4Addr>::new().build()).execute();
        let routes: Vec<_> = routes.try_collect().await?;
        if routes.iter().any(|route| route.header.destination_prefix_length == 0)
            && index_of(&host, &self.host_link).await.is_ok()
        {
            return Ok(());
        }
        remove_link(&host, &self.host_link).await?;
        add_pair(&host, &self.host_link, UPLINK, &self.namespace).await?;
        let taken = addresses_of(&host).await?;
        // Each server starts at its own place, so that two that start together seldom pick the same pair.
        let start = self.host_link.bytes().fold(0, |sum, byte| (sum * 31 + usize::from(byte)) % 127);
        let mut pairs = addresses::transit_pairs().skip(start).chain(addresses::transit_pairs());
        let (outer, inner) =
            pairs.find(|&(outer, _)| !taken.contains(&outer)).context("too many servers on this machine")?;
        host.address().add(index_of(&host, &self.host_link).await?, outer.into(), 31).execute().await?;
        bring_up(&self.netlink, UPLINK, inner, 31, outer).await
    }

    /// The link is closed until it is assigned to a group.
    pub(crate) async fn attach(&self, sandbox: Namespace, isolation: Isolation) -> Result<Plug> {
        let inside = sandbox.netlink().await?;
        inside.link().set(LinkUnspec::new_with_index(LOOPBACK).up().build()).execute().await?;
        let slot = self.add_link(&sandbox).await?;
        let index = index_of(&self.netlink, &link_name(slot)).await?;
        let route = RouteMessageBuilder::<Ipv4Addr>::new().destination_prefix(addresses::alias(slot), 32);
        self.netlink.route().add(route.output_interface(index).build()).execute().await?;
        match isolation {
            Isolation::Microvm => forward_to_tap(&sandbox, &inside).await?,
            _ => bring_up(&inside, "eth0", SANDBOX, PREFIX, GATEWAY).await?,
        }
        // gVisor copies the link's settings into a stack of its own, which would ask by ARP for what it does not find.
        if isolation == Isolation::Gvisor {
            let neighbour = inside.neighbours().add(index_of(&inside, "eth0").await?, GATEWAY.into());
            neighbour.link_layer_address(&MAC).replace().execute().await?;
        }
        Ok(Plug { slot, index })
    }

    /// Also labels the link, so that a restarted server finds it. One that has gone needs no rules.
    pub(crate) async fn assign(&self, plug: Plug, owner: &str, group: u32) -> Result<()> {
        let change = LinkUnspec::new_with_index(plug.index).alias(owner).link_group(group);
        match self.netlink.link().set(change.build()).execute().await {
            Err(rtnetlink::Error::NetlinkError(error)) if error.raw_code() == -libc::ENODEV => Ok(()),
            result => Ok(result?),
        }
    }

    /// The sandboxes' links by owner, and the groups that they are in.
    pub(crate) async fn plugs(&self) -> Result<(HashMap<String, Plug>, BTreeSet<u32>)> {
        let mut links: Vec<_> = self.netlink.link().get().execute().try_collect().await?;
        // The kernel takes its time to remove the link that a sandbox had before its last sleep.
        links.sort_by_key(|link| link.header.index);
        let (mut plugs, mut groups) = (HashMap::new(), BTreeSet::new());
        for link in links {
            let (mut slot, mut owner, index) = (None, None, link.header.index);
            for attribute in link.attributes {
                match attribute {
                    LinkAttribute::IfName(name) => {
                        slot = name.strip_prefix('s').and_then(|it| it.parse().ok())
                    }
                    LinkAttribute::IfAlias(alias) => owner = Some(alias),
                    LinkAttribute::Group(group) => drop(groups.insert(group)),
                    _ => {}
                }
            }
            plugs.extend(owner.zip(slot.map(|slot| Plug { slot, index })));
        }
        Ok((plugs, groups))
    }

    /// The kernel is the only record of which slots are taken.
    async fn add_link(&self, sandbox: &Namespace) -> Result<u16> {
        for _ in 0..MAX_LINKS {
            let slot = self.next_slot.fetch_add(1, Ordering::Relaxed) % MAX_LINKS;
            match add_pair(&self.netlink, &link_name(slot), "eth0", sandbox).await {
                Err(rtnetlink::Error::NetlinkError(error)) if error.raw_code() == -libc::EEXIST => {}
                result => return Ok(result.map(|()| slot)?),
            }
        }
        bail!("{MAX_LINKS} sandboxes already have a link, which is the limit for one server")
    }

    pub(crate) async fn release(&self) -> Result<()> {
        remove_link(&namespace::netlink()?, &self.host_link).await?;
        rustix::mount::unmount(&self.path, rustix::mount::UnmountFlags::DETACH)?;
        Ok(tokio::fs::remove_file(&self.path).await?)
    }
}

/// The host's firewall refuses these too, but anything on the host may flush that, and while no server runs,
/// nothing puts it back.
pub(crate) async fn follow_host_addresses(router: Namespace, host: Handle) {
    let mut refused = BTreeSet::new();
    loop {
        let updated = async {
            let found = addresses_of(&host).await?;
            if found != refused {
                let script = refuse_host(&found);
                router.run(move || nft::apply(&script)).await?;
            }
            anyhow::Ok(found)
        };
        match updated.await {
            Ok(found) => refused = found,
            Err(error) => tracing::warn!("cannot tell the router the host's addresses: {error:#}"),
        }
        tokio::time::sleep(ADDRESS_CHECK).await;
    }
}

fn refuse_host(addresses: &BTreeSet<Ipv4Addr>) -> String {
    let add = |address| format!("; add element ip router host {{ {address} }}");
    format!("flush set ip router host{}", addresses.iter().map(add).collect::<String>())
}

async fn addresses_of(netlink: &Handle) -> Result<BTreeSet<Ipv4Addr>> {
    let found: Vec<_> = netlink.address().get().execute().try_collect().await?;
    let local = |attribute| match attribute {
        AddressAttribute::Local(IpAddr::V4(address)) => Some(address),
        _ => None,
    };
    Ok(found.into_iter().flat_map(|address| address.attributes).filter_map(local).collect())
}

fn link_name(slot: u16) -> String {
    format!("s{slot}")
}

/// Making the peer in its namespace takes a millisecond, where moving it there takes many.
async fn add_pair(
    netlink: &Handle,
    name: &str,
    peer: &str,
    place: &Namespace,
) -> Result<(), rtnetlink::Error> {
    let peer_end = LinkUnspec::new_with_name(peer).address(MAC.into()).arp(false).setns_by_fd(place.raw());
    let pair = LinkVeth::new(name, peer).set_info_data(InfoData::Veth(InfoVeth::Peer(peer_end.build())));
    netlink.link().add(pair.address(MAC.into()).arp(false).up().build()).execute().await
}

async fn bring_up(
    netlink: &Handle,
    name: &str,
    address: Ipv4Addr,
    prefix: u8,
    gateway: Ipv4Addr,
) -> Result<()> {
    let index = index_of(netlink, name).await?;
    netlink.address().add(index, address.into(), prefix).execute().await?;
    netlink.link().set(LinkUnspec::new_with_index(index).up().build()).execute().await?;
    let route = RouteMessageBuilder::<Ipv4Addr>::new().gateway(gateway).output_interface(index);
    Ok(netlink.route().add(route.build()).execute().await?)
}

/// A VM has the sandbox's address, and its namespace only passes packets between it and the router.
async fn forward_to_tap(sandbox: &Namespace, inside: &Handle) -> Result<()> {
    sandbox.run(set_sysctls).await?;
    let (link, tap) = (index_of(inside, "eth0").await?, index_of(inside, TAP).await?);
    for index in [link, tap] {
        let up = LinkUnspec::new_with_index(index).address(MAC.into()).arp(false).up();
        inside.link().set(up.build()).execute().await?;
    }
    let route = || RouteMessageBuilder::<Ipv4Addr>::new();
    let outward = route().gateway(GATEWAY).onlink().output_interface(link);
    inside.route().add(outward.build()).execute().await?;
    Ok(inside
        .route()
        .add(route().destination_prefix(SANDBOX, 32).output_interface(tap).build())
        .execute()
        .await?)
}

async fn index_of(netlink: &Handle, name: &str) -> Result<u32> {
    let link = netlink.link().get().match_name(name.to_owned()).execute().try_next().await?;
    Ok(link.with_context(|| format!("there is no link {name}"))?.header.index)
}

async fn remove_link(netlink: &Handle, name: &str) -> Result<()> {
    if let Ok(index) = index_of(netlink, name).await {
        netlink.link().del(index).execute().await?;
    }
    Ok(())
}

/// Runs inside the router.
fn configure(script: &str) -> Result<()> {
    nft::apply(script).and_then(|()| set_sysctls())
}

fn set_sysctls() -> Result<()> {
    for (name, value) in SYSCTLS {
        fs::write(format!("/proc/sys/net/{name}"), value).with_context(|| format!("cannot set {name}"))?;
    }
    match fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1") {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// The aliases of all slots are loaded at once, so that starting a sandbox changes no rule.
fn rules(opened: &PrivateRanges) -> String {
    let aliases: Vec<_> =
        (0..MAX_LINKS).map(|slot| format!("{}: {}", link_name(slot), addresses::alias(slot))).collect();
    let (aliases, sandbox_bits) = (aliases.join(", "), SANDBOX.to_bits());
    let opened: String = opened.0.iter().map(|range| format!("ip daddr {range} return\n")).collect();
    let proxy_port = proxy::PORT;
    format!(
        r#"table ip router; delete table ip router
        table ip router {{
            map aliases {{ type ifname: ipv4_addr; elements = {{ {aliases} }}; }}
            set private {{ type ipv4_addr; flags interval; elements = {{ {PRIVATE} }}; }}
            set host {{ type ipv4_addr; }}
            set connections {{ type ipv4_addr; flags dynamic; size {MAX_LINKS}; }}
            set logged {{ type ipv4_addr; flags dynamic, timeout; timeout 1m; size {MAX_LINKS}; }}

            # Before connection tracking, and before fragments are put together.
            chain identify {{
                type filter hook prerouting priority -450;
                iifname "s*" ip saddr != {SANDBOX} drop
                iifname "s*" ip saddr set iifname map @aliases
            }}
            # The table of policies has marked the packet by now.
            chain divert {{
                type nat hook prerouting priority dstnat;
                meta mark {TO_PROXY} tcp flags & (syn | ack) == syn goto divert_unless_private
            }}
            chain divert_unless_private {{
                jump screen
                meta mark {TO_PROXY} meta l4proto tcp dnat to {GATEWAY}:{proxy_port}
            }}
            # It takes the mark away where no policy may allow.
            chain screen {{
                ip daddr @host meta mark set 0
                ip daddr {METADATA} meta mark set 0
                {opened}
                ip daddr @private meta mark set 0
            }}
            chain restore {{
                type filter hook postrouting priority 200;
                oifname "s*" icmp type {{ destination-unreachable, time-exceeded }} @th,160,32 set {sandbox_bits}
                oifname "s*" ip daddr set {SANDBOX}
            }}
            chain input {{
                type filter hook input priority filter; policy drop;
                iifname "s*" ip daddr {GATEWAY} meta l4proto {{ tcp, udp }} th dport 53 goto admit
                iifname "s*" ct status dnat meta mark != 0 goto admit
                iifname "s*" goto refuse
            }}
            chain forward {{
                type filter hook forward priority filter; policy drop;
                iifname "s*" jump screen
                iifname "s*" meta mark != {PASS} goto deny
                ct state established,related accept
                # A connection from before a hibernation or a fork is reset, and not left to hang.
                iifname "s*" tcp flags & (syn | ack) != syn goto refuse
                iifname "s*" oifname "{UPLINK}" ct state new goto admit
            }}
            chain admit {{
                ct state new add @connections {{ ip saddr ct count over {CONNECTIONS_PER_SANDBOX} }} goto refuse
                accept
            }}
            chain deny {{
                update @logged {{ ip saddr limit rate 20/second burst 50 packets }} log group {LOG_GROUP}
                goto refuse
            }}
            chain refuse {{
                meta l4proto tcp reject with tcp reset
                reject with icmp type admin-prohibited
            }}
            chain translate {{
                type nat hook postrouting priority srcnat;
                oifname "{UPLINK}" masquerade
            }}
        }}"#
    )
}
