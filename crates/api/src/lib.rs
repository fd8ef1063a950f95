//! Hibernal over HTTP: the native API, those of E2B and OpenSandbox, MCP, the console, and sandboxes' ports.
//! Everything here translates; the rules are the engine's.

mod access;
mod body;
mod cluster;
mod console;
mod download;
mod e2b;
mod extract;
mod form;
mod ingress;
pub mod mcp;
mod native;
mod opensandbox;
mod proxy;
mod refusal;
mod route;
mod server;
mod tls;

use std::sync::Arc;

use hibernal_engine::Engine;

pub use self::native::wire;
pub use self::server::{Audience, Listener, serve};
pub use self::tls::Certificate;

#[derive(Debug, Clone)]
pub struct Config {
    /// Ports are advertised as `<port>-<id>.<domain>`. It may end in a port.
    pub domain: String,
    /// Whether they are advertised with `https`.
    pub is_secure: bool,
    /// Whether a proxy in front has ended TLS for every client.
    pub is_behind_tls: bool,
    /// How long a connection may stay open before one of its requests has been let in.
    pub header_timeout: std::time::Duration,
    /// Makes a sandbox from an E2B SDK pause at its deadline and wake on access, unless it asks otherwise.
    pub e2b_persist: bool,
}

#[derive(Debug, Clone)]
struct App {
    engine: Arc<Engine>,
    config: Arc<Config>,
}
