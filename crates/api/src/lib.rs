//! Hibernal over HTTP: the E2B API, the native API and sandboxes' ports, on one listener.
//! Everything here translates; the rules are the engine's.

mod body;
mod download;
mod e2b;
mod extract;
mod native;
mod proxy;
mod refusal;
mod route;
mod server;

use std::sync::Arc;

use hibernal_engine::Engine;

pub use self::native::wire;
pub use self::server::serve;

#[derive(Debug, Clone)]
pub struct Config {
    /// Ports are advertised as `<port>-<id>.<domain>`. It may end in a port.
    pub domain: String,
    /// Makes a sandbox from an E2B SDK pause at its deadline and wake on access, unless it asks otherwise.
    pub e2b_persist: bool,
}

#[derive(Debug, Clone)]
struct App {
    engine: Arc<Engine>,
    config: Arc<Config>,
}
