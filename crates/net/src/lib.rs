//! The sandboxes' network.
//!
//! ```text
//! sandbox eth0 ── s<slot> ┐
//! sandbox eth0 ── s<slot> ┼─ router namespace ── uplink ── hib<owner> on the host ── NAT ── the world
//! ```
//!
//! Every sandbox has the same address. The router tells them apart by link, and holds the rules about where
//! they may go, out of reach of both the sandboxes and the host's own firewall tools. The host sees one link.

mod addresses;
mod dns;
mod firewall;
mod namespace;
mod nft;
mod router;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::task::JoinSet;

pub use self::addresses::{GATEWAY, MAX_LINKS, SANDBOX, is_public};
use self::firewall::Firewall;
pub use self::nft::check_nftables;
use self::router::Router;

#[derive(Debug)]
pub struct Network {
    router: Router,
    firewall: Arc<Firewall>,
    /// DNS, and the watch over the host's firewall and addresses.
    tasks: tokio::sync::Mutex<JoinSet<()>>,
}

impl Network {
    /// Sets the network up, or takes over the one that an earlier server left in `run_directory`. `owner`
    /// tells it from those of other servers on the machine.
    pub async fn open(owner: &str, run_directory: &Path) -> Result<Self> {
        let link = format!("hib{owner}");
        let firewall = Arc::new(Firewall::new(owner, &link));
        firewall.install().await.context("cannot set up the host's firewall")?;
        let router =
            Router::open(&run_directory.join("router"), &link).await.context("cannot set up the router")?;
        let mut tasks = JoinSet::new();
        dns::serve(router.namespace(), &mut tasks).await.context("cannot serve DNS")?;
        tasks.spawn(firewall.clone().keep(nft::Changes::subscribe()?));
        tasks.spawn(router::follow_host_addresses(router.namespace().clone(), namespace::netlink()?));
        Ok(Self { router, firewall, tasks: tasks.into() })
    }

    /// Brings up the loopback of a sandbox's namespace and, if `outbound`, links it to the router. The link
    /// ends with the namespace.
    pub async fn attach(&self, namespace: OwnedFd, outbound: bool) -> Result<()> {
        self.router.attach(namespace.into(), outbound).await.context("cannot set up the sandbox's network")
    }

    /// Removes everything that `open` made. No sandbox may be running.
    pub async fn release(&self) -> Result<()> {
        self.tasks.lock().await.shutdown().await;
        self.router.release().await?;
        self.firewall.remove().await
    }
}
