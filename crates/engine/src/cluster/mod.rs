//! Several servers as one. `docs/cluster.md` has the rules, and why they are safe.
//!
//! Every sandbox, snapshot and volume has one node, which alone changes it. On any other a call fails with
//! [`ErrorKind::Elsewhere`] before it has had an effect, so an API only has to send its request on.

mod asks;
mod drain;
mod inherit;
mod notes;
mod placement;
mod pulse;
mod sentry;
mod tenure;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, ensure};
use hibernal_catalog::{Catalog, Change, ClusterChange};
use hibernal_net::tls::Mutual;
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

pub use self::asks::{Ask, Peers};
pub(crate) use self::inherit::moved;
pub(crate) use self::notes::Note;
use self::tenure::Tenure;
use crate::data_directory::DataDirectory;
use crate::keys::Keys;
use crate::locks::Locks;
use crate::model::{Facts, Member, MemberState, NodeId, SandboxId, Size};
use crate::{ClusterSettings, Engine, Error, ErrorKind, Lapse, Result, Sandbox};

/// How long a request waits for a sandbox that is about to run again, before it is told how things stand.
const RESUMING: Duration = Duration::from_secs(10);

/// Work that has been sent on this often stays, since what nodes know of each other's room is a second old.
pub(crate) const SETTLED: u8 = 2;

tokio::task_local! {
    static HOPS: u8;
}

/// For a request that has been sent from node to node that many times.
pub fn after_hops<F: Future>(hops: u8, work: F) -> impl Future<Output = F::Output> {
    HOPS.scope(hops, work)
}

pub fn hops() -> u8 {
    HOPS.try_with(|hops| *hops).unwrap_or(0)
}

#[derive(Debug)]
pub(crate) struct Cluster {
    settings: ClusterSettings,
    tenure: Arc<Tenure>,
    tls: Mutual,
    peers: OnceLock<Arc<dyn Peers>>,
    /// This node as it has joined.
    joined: Member,
    /// As last reported, and locked while that is done.
    reported: tokio::sync::Mutex<Member>,
    is_draining: AtomicBool,
    /// Whether memory and the pool had room when they were last looked at.
    has_space: AtomicBool,
    /// As last read.
    members: RwLock<Vec<Member>>,
    /// Each is cancelled once no node serves at that address.
    partings: Mutex<HashMap<SocketAddr, CancellationToken>>,
    reading_notes: tokio::sync::Mutex<()>,
    may_have_work: Notify,
    pub(crate) moves: Locks<SandboxId>,
}

pub(crate) enum Whereabouts {
    Serving(SocketAddr),
    /// It does nothing more in this life, so what it has can be taken.
    Absent(Member),
}

/// The name under which one start of a node is fenced in the store.
fn life_of(member: &Member) -> String {
    format!("{}-{}", member.node, member.life.as_microsecond())
}

impl Error {
    pub(crate) fn elsewhere(address: SocketAddr) -> Self {
        Self::new(
            ErrorKind::Elsewhere(address),
            "another node has it, and does not answer just now; try again",
        )
    }
}

impl Cluster {
    /// The Lease comes before the catalog, so that a node which has seized it cannot go on to declare this life lost.
    pub(crate) async fn join(
        settings: ClusterSettings,
        directory: &DataDirectory,
        catalog: &Catalog,
        keys: &Keys,
    ) -> anyhow::Result<Self> {
        let (node, members) = (&directory.node, catalog.members(&directory.node).await?);
        ensure!(
            members
                .iter()
                .flat_map(|member| &member.facts)
                .all(|facts| facts.master_key == keys.fingerprint()),
            "its nodes have another master key than HIBERNAL_MASTER_KEY"
        );
        let was_lost = members.iter().any(|member| member.node == *node && member.is_lost());
        let tenure =
            Tenure::acquire(&settings, directory, was_lost).await.context("cannot take this node's Lease")?;
        let facts = Facts {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            address: settings.address,
            version: env!("CARGO_PKG_VERSION").into(),
            master_key: keys.fingerprint(),
            cpus: 0,
            memory: Size(0),
            has_room: false,
            load: 0,
        };
        let life = Timestamp::from_microsecond(Timestamp::now().as_microsecond())?;
        // It gets no work before its first report, which a node that cannot start never makes.
        let joined = Member { node: node.clone(), life, state: MemberState::Draining, facts: Some(facts) };
        catalog.commit(vec![Change::Cluster(ClusterChange::Join(joined.clone()))]).await?;
        Ok(Self {
            settings,
            tenure: tenure.keep()?,
            tls: Mutual::new(keys.derive("nodes").as_bytes())?,
            peers: OnceLock::new(),
            reported: joined.clone().into(),
            joined,
            is_draining: AtomicBool::new(false),
            has_space: AtomicBool::new(false),
            members: catalog.members(node).await?.into(),
            partings: Mutex::default(),
            reading_notes: Default::default(),
            may_have_work: Notify::new(),
            moves: Locks::default(),
        })
    }

    pub(crate) fn life(&self) -> String {
        life_of(&self.joined)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.settings.address
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Acquire)
    }

    pub(crate) fn members(&self) -> Vec<Member> {
        self.members.read().clone()
    }

    pub(crate) fn member(&self, node: &NodeId) -> Option<Member> {
        self.members.read().iter().find(|member| member.node == *node).cloned()
    }

    pub(crate) fn member_at(&self, address: SocketAddr) -> Option<Member> {
        let members = self.members.read();
        members.iter().find(|member| member.is_serving() && member.address() == Some(address)).cloned()
    }

    /// How much longer this node's sandboxes may run without a renewal.
    pub(crate) fn time_left(&self) -> Duration {
        self.tenure.time_left()
    }
}

/// What an API needs in order to serve other nodes, and to reach them.
#[derive(Debug, Clone)]
pub struct Peering {
    pub tls: Mutual,
    /// Long enough for a node that has died to be replaced.
    pub patience: Duration,
}

impl Engine {
    pub fn peering(&self) -> Option<Peering> {
        let cluster = self.cluster.as_ref()?;
        Some(Peering { tls: cluster.tls.clone(), patience: cluster.settings.lease * 2 })
    }

    /// When the node at that address stops, or is given up for lost.
    pub fn parting(&self, address: SocketAddr) -> Lapse {
        let token = |cluster: &Cluster| cluster.partings.lock().entry(address).or_default().clone();
        Lapse { causes: self.cluster.iter().map(token).collect(), at: None }
    }

    /// Fails unless this server should be sent new work.
    pub fn require_ready(&self) -> Result<()> {
        match &self.cluster {
            Some(cluster) if cluster.is_draining() => {
                Err(Error::new(ErrorKind::NoRoom, "the node is stopping; try again"))
            }
            _ => self.require_tenure(),
        }
    }

    pub(crate) fn require_tenure(&self) -> Result<()> {
        let message = "the node cannot renew its Lease, so its sandboxes stand still; try again";
        match &self.cluster {
            Some(cluster) if cluster.time_left().is_zero() => {
                Err(Error::new(ErrorKind::Unavailable, message))
            }
            _ => Ok(()),
        }
    }

    /// Completes when another node has seized this one's Lease. The process then has to exit at once.
    pub async fn dismissed(&self) {
        match &self.cluster {
            Some(cluster) => cluster.tenure.lost().await,
            None => std::future::pending().await,
        }
    }

    /// For the names of the saves of a sandbox or volume that has this generation.
    pub(crate) fn term(&self, generation: u32) -> u32 {
        if self.cluster.is_some() { generation } else { 0 }
    }

    pub(crate) fn require_node(&self, node: &NodeId) -> Result<()> {
        if *node == self.node {
            return Ok(());
        }
        let address = self.cluster.as_ref().and_then(|cluster| cluster.member(node)?.address());
        Err(address.map_or_else(|| unknown(node), Error::elsewhere))
    }

    pub(crate) async fn whereabouts(&self, node: &NodeId) -> Result<Whereabouts> {
        let cluster = self.cluster.as_ref().ok_or_else(|| unknown(node))?;
        if !cluster.member(node).as_ref().is_some_and(Member::is_serving) {
            self.read_members(cluster).await?;
        }
        match cluster.member(node).ok_or_else(|| unknown(node))? {
            member if member.is_serving() => {
                member.address().map(Whereabouts::Serving).ok_or_else(|| unknown(node))
            }
            member => Ok(Whereabouts::Absent(member)),
        }
    }

    /// For a request. It takes the sandbox over from a node that is absent.
    pub(crate) async fn bring(self: &Arc<Self>, mut sandbox: Sandbox) -> Result<Sandbox> {
        if let node = &sandbox.record().node
            && *node != self.node
        {
            match self.whereabouts(node).await? {
                Whereabouts::Serving(address) => return Err(Error::elsewhere(address)),
                Whereabouts::Absent(member) => {
                    self.require_open()?;
                    self.inherit_sandbox(sandbox.id(), member).await?;
                    sandbox = self.load(&sandbox.id()).await?;
                }
            }
        }
        if sandbox.record().resumes {
            drop(tokio::time::timeout(RESUMING, Box::pin(sandbox.resume_if_owed())).await);
        }
        sandbox.require_own().map(|()| sandbox)
    }

    pub(crate) fn start_cluster(self: &Arc<Self>) {
        if self.cluster.is_some() {
            self.tasks.spawn(pulse::run(self.clone()));
            self.tasks.spawn(sentry::run(self.clone()));
        }
    }
}

fn unknown(node: &NodeId) -> Error {
    Error::new(ErrorKind::Unavailable, format!("node {node} has it, and is not known to serve; try again"))
}
