//! What one node asks of another directly. These messages pass between versions, so they may only gain kinds.

use std::fmt::Debug;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture, join_all};
use serde::{Deserialize, Serialize};

use crate::model::{KeyId, Member, NodeId, SandboxId, VolumeId};
use crate::store::Care;
use crate::{BulkAction, Engine, Error, ErrorKind, Result};

/// A node that takes longer finds out by itself.
const NUDGE: Duration = Duration::from_secs(2);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    /// Read the teams and your notes now.
    CatchUp,
    Act {
        key: KeyId,
        sandbox: SandboxId,
        action: BulkAction,
    },
    YieldVolume {
        volume: VolumeId,
        to: NodeId,
    },
    Save(hibernal_store::Subject),
}

/// Carries an [`Ask`] to [`Engine::answer`] on another node.
pub trait Peers: Debug + Send + Sync {
    fn ask<'a>(&'a self, address: SocketAddr, ask: &'a Ask) -> BoxFuture<'a, io::Result<Result<()>>>;
}

impl Engine {
    pub fn use_peers(&self, peers: Arc<dyn Peers>) {
        self.cluster.iter().zip([peers]).for_each(|(cluster, peers)| drop(cluster.peers.set(peers)));
    }

    pub(crate) async fn ask(&self, address: SocketAddr, ask: Ask) -> Result<()> {
        let peers = self.cluster.as_ref().and_then(|cluster| cluster.peers.get());
        let answer = tokio::select! {
            answer = OptionFuture::from(peers.map(|peers| peers.ask(address, &ask))) => answer.and_then(io::Result::ok),
            () = self.parting(address).happened() => None,
            () = self.stopping.cancelled() => None,
        };
        answer.unwrap_or_else(|| {
            Err(Error::new(ErrorKind::Unavailable, "another node does not answer; try again"))
        })
    }

    /// Returns once those nodes have read what is in the catalog for them, or have had their time.
    pub(crate) async fn nudge(&self, which: impl Fn(&Member) -> bool) {
        let Some(cluster) = &self.cluster else { return };
        // One may have joined within the last second.
        drop(self.read_members(cluster).await);
        let mut others = cluster.members();
        others.retain(|member| member.node != self.node && member.is_serving() && which(member));
        let asks = others.iter().filter_map(Member::address).map(|address| self.ask(address, Ask::CatchUp));
        drop(tokio::time::timeout(NUDGE, join_all(asks)).await);
    }

    pub async fn answer(self: &Arc<Self>, ask: Ask) -> Result<()> {
        let engine = self.clone();
        self.finish(async move {
            match ask {
                Ask::CatchUp => {
                    engine.read_teams().await?;
                    engine.cluster.iter().for_each(|cluster| cluster.may_have_work.notify_one());
                    engine.read_notes().await
                }
                Ask::Act { key, sandbox, action } => {
                    let caller = engine.callers().into_iter().find(|caller| caller.key.id == key);
                    let caller =
                        caller.ok_or_else(|| Error::new(ErrorKind::Forbidden, "the key has ended"))?;
                    engine.act_on(&caller, &sandbox, action).await
                }
                Ask::YieldVolume { volume, to } => engine.yield_volume(&volume, &to).await,
                Ask::Save(subject) => engine.save_now(subject, Care::Usual).await.map(drop),
            }
        })
        .await
    }
}
