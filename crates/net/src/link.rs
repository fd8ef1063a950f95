//! What the server knows of each sandbox's link.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, watch};

use crate::chains::Chain;
use crate::denials::Throttle;
use crate::router::Plug;
use crate::{Bounds, Denial, Rules, addresses};

const PROXIED_CONNECTIONS: usize = 512;
pub(crate) const PENDING_QUERIES: usize = 64;
const LEARNED_ADDRESSES: usize = 4096;
const NAMES_PER_ADDRESS: usize = 16;

/// Dropping it ends what the server does for the sandbox, and leaves the kernel's rules as they are.
#[derive(Debug)]
pub struct Link {
    pub(crate) plug: Option<Plug>,
    pub(crate) owner: String,
    rules: watch::Sender<Arc<Rules>>,
    chain: Mutex<Option<Arc<Chain>>>,
    client: Arc<Client>,
}

/// A link, as the resolver and the proxy see it.
#[derive(Debug)]
pub(crate) struct Client {
    owner: String,
    pub(crate) bounds: Arc<Bounds>,
    /// It closes with the link.
    pub(crate) rules: watch::Receiver<Arc<Rules>>,
    pub(crate) connections: Arc<Semaphore>,
    pub(crate) queries: Arc<Semaphore>,
    /// The names by which the sandbox has looked addresses up.
    learned: Mutex<HashMap<Ipv4Addr, Vec<String>>>,
    throttle: Mutex<Throttle>,
    denials: mpsc::Sender<Denial>,
}

#[derive(Debug)]
pub(crate) struct Links {
    by_alias: Mutex<HashMap<IpAddr, Weak<Link>>>,
    denials: mpsc::Sender<Denial>,
}

impl Links {
    pub(crate) fn new(denials: mpsc::Sender<Denial>) -> Self {
        Self { by_alias: Mutex::default(), denials }
    }

    /// It starts closed.
    pub(crate) fn add(&self, owner: &str, plug: Option<Plug>, bounds: Arc<Bounds>) -> Arc<Link> {
        let rules = watch::Sender::new(Arc::new(Rules::closed()));
        let client = Client {
            owner: owner.into(),
            bounds,
            rules: rules.subscribe(),
            connections: Semaphore::new(PROXIED_CONNECTIONS).into(),
            queries: Semaphore::new(PENDING_QUERIES).into(),
            learned: Mutex::default(),
            throttle: Mutex::default(),
            denials: self.denials.clone(),
        };
        let link =
            Arc::new(Link { plug, owner: owner.into(), rules, chain: None.into(), client: client.into() });
        self.by_alias
            .lock()
            .extend(plug.map(|plug| (addresses::alias(plug.slot).into(), Arc::downgrade(&link))));
        link
    }

    pub(crate) fn find(&self, source: IpAddr) -> Option<Arc<Client>> {
        Some(self.by_alias.lock().get(&source)?.upgrade()?.client.clone())
    }
}

impl Link {
    pub(crate) fn is_in(&self, chain: &Chain) -> bool {
        self.chain.lock().as_ref().is_some_and(|own| own.group == chain.group)
    }

    pub(crate) fn set(&self, rules: Rules, chain: Arc<Chain>) {
        *self.chain.lock() = Some(chain);
        self.rules.send_replace(rules.into());
    }
}

impl Client {
    pub(crate) fn rules(&self) -> Arc<Rules> {
        self.rules.borrow().clone()
    }

    pub(crate) fn learn(&self, address: Ipv4Addr, name: &str) {
        let mut learned = self.learned.lock();
        if learned.len() >= LEARNED_ADDRESSES {
            learned.clear();
        }
        let names = learned.entry(address).or_default();
        names.retain(|known| known != name);
        names.truncate(NAMES_PER_ADDRESS - 1);
        names.insert(0, name.into());
    }

    /// The latest first.
    pub(crate) fn names_of(&self, address: Ipv4Addr) -> Vec<String> {
        self.learned.lock().get(&address).cloned().unwrap_or_default()
    }

    pub(crate) fn report(&self, what: String) {
        if let Some(detail) = self.throttle.lock().admit(what) {
            // A log that cannot keep up must not hold the network back.
            drop(self.denials.try_send(Denial { owner: self.owner.clone(), detail }));
        }
    }
}
