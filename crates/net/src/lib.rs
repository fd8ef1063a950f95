//! The sandboxes' network.
//!
//! ```text
//! sandbox eth0 ── s<slot> ┐                  ┌─ uplink ── hib<owner> on the host ── NAT ─┐
//!                         ├─ router namespace┤                                           ├─ the world
//! sandbox eth0 ── s<slot> ┘                  └─ the server's resolver and proxy ─────────┘
//! ```
//!
//! Every sandbox has the same address. The router tells them apart by link, and holds the rules about where
//! they may go, out of reach of both the sandboxes and the host's own firewall tools. The host sees one link.
//!
//! The kernel decides whatever addresses and ports can decide. What depends on a name, gets a secret, or has to
//! leave through another proxy is handed to the server's.

mod addresses;
mod chains;
mod denials;
mod dns;
mod firewall;
mod link;
mod namespace;
mod nft;
mod proxy;
mod router;
mod rules;
pub mod tls;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use hibernal_protocol::Isolation;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

pub use self::addresses::{GATEWAY, MAX_LINKS, PrivateRanges, SANDBOX, is_public};
use self::chains::Chains;
pub use self::denials::Denial;
use self::firewall::Firewall;
pub use self::link::Link;
use self::link::Links;
pub use self::nft::check_nftables;
pub use self::proxy::{Authority, Injector, Upstream};
use self::router::{Plug, Router};
pub use self::rules::{Bounds, Rules};

#[derive(Debug)]
pub struct Network {
    router: Router,
    firewall: Arc<Firewall>,
    bounds: Arc<Bounds>,
    chains: Chains,
    links: Arc<Links>,
    /// The links that an earlier server left, by owner.
    left: Mutex<HashMap<String, Plug>>,
    /// DNS, the proxy, and the watch over denials and over the host's firewall and addresses.
    tasks: tokio::sync::Mutex<JoinSet<()>>,
}

impl Network {
    /// Sets the network up, or takes over the one that an earlier server left in `run_directory`. `owner`
    /// tells it from those of other servers on the machine.
    pub async fn open(
        owner: &str,
        run_directory: &Path,
        bounds: Bounds,
        denials: mpsc::Sender<Denial>,
    ) -> Result<Self> {
        let (link, bounds) = (format!("hib{owner}"), Arc::new(bounds));
        let firewall = Arc::new(Firewall::new(owner, &link));
        firewall.install().await.context("cannot set up the host's firewall")?;
        let router = Router::open(&run_directory.join("router"), &link, &bounds.private).await;
        let router = router.context("cannot set up the router")?;
        let (left, groups) = router.plugs().await?;
        let chains = Chains::open(router.namespace().clone(), groups).await?;
        let (mut tasks, links) = (JoinSet::new(), Arc::new(Links::new(denials)));
        tasks.spawn(dns::serve(router.namespace(), links.clone()).await.context("cannot serve DNS")?);
        tasks.spawn(proxy::serve(router.namespace(), links.clone()).await.context("cannot serve the proxy")?);
        tasks.spawn(denials::follow(router.namespace(), links.clone()).await.context("cannot log denials")?);
        tasks.spawn(firewall.clone().keep(nft::Changes::subscribe()?));
        tasks.spawn(router::follow_host_addresses(router.namespace().clone(), namespace::netlink()?));
        Ok(Self { router, firewall, bounds, chains, links, left: left.into(), tasks: tasks.into() })
    }

    /// Brings up the loopback of a sandbox's namespace, and links it to the router. The link ends with the namespace.
    pub async fn attach(
        &self,
        owner: &str,
        namespace: OwnedFd,
        isolation: Isolation,
        rules: Rules,
    ) -> Result<Arc<Link>> {
        let plug = self
            .router
            .attach(namespace.into(), isolation)
            .await
            .context("cannot set up the sandbox's network")?;
        self.take(owner, Some(plug), rules).await
    }

    /// For a sandbox that has outlived an earlier server. One that may run Docker can have deleted its link.
    pub async fn adopt(&self, owner: &str, rules: Rules) -> Result<Arc<Link>> {
        let plug = self.left.lock().remove(owner);
        self.take(owner, plug, rules).await
    }

    async fn take(&self, owner: &str, plug: Option<Plug>, rules: Rules) -> Result<Arc<Link>> {
        let link = self.links.add(owner, plug, self.bounds.clone());
        self.enforce(&link, rules).await.map(|()| link)
    }

    /// It applies to open connections too. After a failure the old rules hold. Calls for one link must not overlap.
    pub async fn enforce(&self, link: &Link, rules: Rules) -> Result<()> {
        let applied = async {
            let chain = self.chains.obtain(chains::Text::of(&rules, &self.bounds)).await?;
            if let Some(plug) = link.plug.filter(|_| !link.is_in(&chain)) {
                self.router.assign(plug, &link.owner, chain.group).await?;
            }
            anyhow::Ok(chain)
        };
        let chain = applied.await.context("cannot apply the egress rules")?;
        link.set(rules, chain);
        Ok(())
    }

    /// Removes everything that `open` made. No sandbox may be running.
    pub async fn release(&self) -> Result<()> {
        self.tasks.lock().await.shutdown().await;
        self.router.release().await?;
        self.firewall.remove().await
    }
}
