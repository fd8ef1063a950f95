//! Decides which API, or which sandbox's port, a request is for.

use std::net::SocketAddr;

use axum::Router;
use axum::extract::Request;
use axum::http::header::HOST;
use axum::response::Response;
use hibernal_engine::model::SandboxId;
use tower::ServiceExt;

use crate::extract::header;
use crate::{App, e2b, native};

/// A port of a sandbox, as a request names it.
#[derive(Debug, Clone)]
pub(crate) struct Target {
    pub(crate) sandbox: String,
    pub(crate) port: u16,
}

#[derive(Debug)]
pub(crate) struct Routes {
    app: App,
    native: Router,
    control: Router,
    envd: Router,
}

impl Routes {
    pub(crate) fn new(app: App) -> Self {
        Self {
            native: native::router(&app),
            control: e2b::control_router(&app),
            envd: e2b::envd_router(&app),
            app,
        }
    }

    pub(crate) async fn answer(&self, mut request: Request, peer: SocketAddr) -> Response {
        request.extensions_mut().insert(peer);
        let path = request.uri().path();
        let router = match by_headers(&request).or_else(|| by_host(header(request.headers(), HOST)?)) {
            Some(target) if target.port != e2b::ENVD_PORT => {
                return e2b::forward(&self.app, target, request).await;
            }
            Some(target) => {
                request.extensions_mut().insert(target);
                &self.envd
            }
            // A signed URL, which names no sandbox.
            None if path == "/files" => &self.envd,
            None if path == "/api" || path.starts_with("/api/") => &self.native,
            None => &self.control,
        };
        let Ok(response) = router.clone().oneshot(request).await;
        response
    }
}

fn by_headers(request: &Request) -> Option<Target> {
    let sandbox = header(request.headers(), e2b::SANDBOX_HEADER)?.into();
    // Nothing listens on port 0, which is the answer that a malformed one should get.
    let port =
        header(request.headers(), e2b::PORT_HEADER).map_or(e2b::ENVD_PORT, |port| port.parse().unwrap_or(0));
    Some(Target { sandbox, port })
}

/// Any domain will do, since a server is often reached by more names than it knows.
fn by_host(host: &str) -> Option<Target> {
    let (port, id) = host.split_once('.')?.0.split_once('-')?;
    let id: SandboxId = id.to_ascii_lowercase().parse().ok()?;
    Some(Target { sandbox: id.to_string(), port: port.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_port_and_an_id_make_a_host_a_sandboxs() {
        let id = SandboxId::random();
        let target = by_host(&format!("3000-{}.localhost:8700", id.as_str().to_uppercase())).unwrap();
        assert_eq!((target.sandbox, target.port), (id.to_string(), 3000));
        for host in
            ["10-0-0-1.nip.io", "127.0.0.1:8700", "1-api.example.com", &format!("70000-{id}.example.com")]
        {
            assert!(by_host(host).is_none(), "{host}");
        }
    }
}
