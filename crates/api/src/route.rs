//! Decides which API, or which sandbox's port, a request is for.

use std::net::SocketAddr;

use axum::Router;
use axum::extract::Request;
use axum::http::header::{CONTENT_SECURITY_POLICY, HOST};
use axum::http::{HeaderMap, HeaderValue};
use axum::response::Response;
use hibernal_engine::model::SandboxId;
use tower::ServiceExt;

use crate::access::Pass;
use crate::body::{answer_until_lapse, until_lapse};
use crate::cluster::Forwarder;
use crate::extract::header;
use crate::{App, console, e2b, mcp, native, opensandbox};

const POLICY: &str = "sandbox allow-downloads allow-forms allow-modals allow-popups allow-scripts";
/// By these a reply changes how a browser treats its whole origin.
const ORIGIN_WIDE: [&str; 6] =
    ["alt-svc", "clear-site-data", "nel", "report-to", "service-worker-allowed", "strict-transport-security"];

#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct Peer {
    pub(crate) address: SocketAddr,
    pub(crate) is_secure: bool,
}

/// Marks a request for a port whose host is that port's alone.
#[derive(Debug, Clone, Copy)]
pub(crate) struct OwnOrigin;

/// A port of a sandbox, as a request names it.
#[derive(Debug, Clone, PartialEq, Eq)]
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
    opensandbox: Router,
    mcp: Router,
    forwarder: Option<Forwarder>,
}

impl Routes {
    pub(crate) fn new(app: App) -> Self {
        Self {
            native: native::router(&app),
            control: e2b::control_router(&app),
            envd: e2b::envd_router(&app),
            opensandbox: opensandbox::router(&app),
            mcp: mcp::router(&app),
            forwarder: app.engine.peering().map(|peering| Forwarder::new(&app.engine, peering)),
            app,
        }
    }

    pub(crate) async fn answer(
        &self,
        mut request: Request,
        peer: Peer,
        is_node: bool,
        pass: Pass,
    ) -> Response {
        // HTTP/2 has the host in the URI, and so may HTTP/1, where that one counts.
        if let Some(Ok(host)) = request.uri().authority().map(|host| host.as_str().parse()) {
            request.headers_mut().insert(HOST, host);
        }
        match &self.forwarder {
            Some(forwarder) if is_node => forwarder.answer_node(self, request, pass).await,
            Some(forwarder) => forwarder.answer_client(self, request, peer, pass).await,
            None => self.answer_here(request, peer, pass).await,
        }
    }

    pub(crate) async fn answer_here(&self, mut request: Request, peer: Peer, pass: Pass) -> Response {
        if peer.is_secure {
            request.headers_mut().insert("x-forwarded-proto", HeaderValue::from_static("https"));
        }
        let (named, own) = (by_headers(&request), header(request.headers(), HOST).and_then(by_host));
        let target = named.or(own.clone());
        if target.is_none()
            && let Some(page) = console::answer(&request)
        {
            return page;
        }
        let has_own_origin = target.as_ref().is_some_and(|it| it.port != e2b::ENVD_PORT) && target == own;
        request.extensions_mut().insert(peer);
        request.extensions_mut().insert(pass.clone());
        if has_own_origin {
            request.extensions_mut().insert(OwnOrigin);
        }
        let mut response = self.route(target, request.map(|body| until_lapse(body, pass.clone()))).await;
        if !has_own_origin {
            deny_origin(response.headers_mut());
        }
        response.map(|body| answer_until_lapse(body, pass))
    }

    async fn route(&self, target: Option<Target>, mut request: Request) -> Response {
        let path = request.uri().path();
        let router = match target {
            Some(target) if target.port != e2b::ENVD_PORT => {
                return e2b::forward(&self.app, target, request).await;
            }
            Some(target) => {
                request.extensions_mut().insert(target);
                &self.envd
            }
            // A signed URL, which names no sandbox.
            None if path == "/files" => &self.envd,
            None if path == "/api" || path == "/metrics" || path.starts_with("/api/") => &self.native,
            None if path.starts_with("/v1/") => &self.opensandbox,
            None if path == "/mcp" => &self.mcp,
            None => &self.control,
        };
        let Ok(response) = router.clone().oneshot(request).await;
        response
    }
}

/// Any reply may hold a sandbox's content, which must not act as the origin that it is served from.
fn deny_origin(headers: &mut HeaderMap) {
    ORIGIN_WIDE.iter().for_each(|name| _ = headers.remove(*name));
    headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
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
