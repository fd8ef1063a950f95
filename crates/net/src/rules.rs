//! All that decides where a sandbox's traffic goes.

use std::net::{IpAddr, SocketAddrV4};
use std::sync::Arc;

use hibernal_catalog::model::Policy;

use crate::{Injector, PrivateRanges, Upstream};

/// The operator's, for every sandbox.
#[derive(Debug, Clone, Default)]
pub struct Bounds {
    /// Nothing that this denies can be allowed.
    pub ceiling: Policy,
    pub private: PrivateRanges,
    pub upstream: Option<Upstream>,
}

/// One sandbox's.
#[derive(Debug, Clone, Default)]
pub struct Rules {
    pub policy: Policy,
    /// It is reached through the operator's, if there is one.
    pub upstream: Option<Upstream>,
    pub injector: Option<Arc<dyn Injector>>,
}

impl Rules {
    pub fn closed() -> Self {
        Self { policy: Policy::CLOSED, ..Self::default() }
    }

    pub(crate) fn allows(&self, bounds: &Bounds, to: SocketAddrV4, name: Option<&str>) -> bool {
        [&self.policy, &bounds.ceiling].iter().all(|policy| policy.allows(*to.ip(), to.port(), name))
    }

    pub(crate) fn resolves(&self, bounds: &Bounds, name: &str) -> bool {
        self.policy.resolves(name) && bounds.ceiling.resolves(name)
    }

    pub(crate) fn has_names(&self, bounds: &Bounds) -> bool {
        self.policy.names().chain(bounds.ceiling.names()).next().is_some()
    }
}

impl Bounds {
    /// Whether the ceiling lets the server fetch from there for a tenant. Without an address, whether it may look.
    pub fn may_fetch(&self, name: Option<&str>, address: Option<IpAddr>, port: u16) -> bool {
        match address.map(|address| address.to_canonical()) {
            Some(IpAddr::V4(address)) => self.ceiling.allows(address, port, name),
            Some(IpAddr::V6(_)) => self.ceiling == Policy::default(),
            None => name.is_some_and(|name| self.ceiling.resolves(name)),
        }
    }

    /// For the connections that the server makes itself, which the router does not see.
    pub(crate) fn may_dial(&self, address: IpAddr) -> bool {
        crate::is_public(address) || self.private.opens(address)
    }
}
