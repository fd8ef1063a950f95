//! Passes a request to a server in a sandbox, unbuffered in both directions, WebSockets included.

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONNECTION, HOST, HeaderName, UPGRADE};
use axum::http::uri::PathAndQuery;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Version};
use axum::response::Response;
use hibernal_engine::{Lapse, Sandbox, tls};
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_util::either::Either;

use crate::refusal::{Refusal, Result};
use crate::route::Peer;

const HOP_BY_HOP: [&str; 6] =
    ["connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"];

/// The caller has checked that the request may reach the port.
pub(crate) async fn forward(sandbox: &Sandbox, port: u16, mut request: Request) -> Result<Response> {
    let tunnel = match (sandbox.dial(port).await?, sandbox.record().ingress.https_ports.contains(&port)) {
        (tunnel, false) => Either::Left(tunnel),
        (tunnel, true) => {
            Either::Right(Box::new(tls::connect_unverified(tunnel).await.map_err(|error| {
                Refusal::new(
                    StatusCode::BAD_GATEWAY,
                    format!("the server on port {port} does not speak TLS: {error}"),
                )
            })?))
        }
    };
    let from_client = request.extensions_mut().remove::<OnUpgrade>();
    readdress(&mut request, sandbox.host_header(port));

    let no_answer = |error: hyper::Error| {
        Refusal::new(
            StatusCode::BAD_GATEWAY,
            format!("the server on port {port} gave no HTTP answer: {error}"),
        )
    };
    let handshake = http1::Builder::new().preserve_header_case(true).handshake(TokioIo::new(tunnel)).await;
    let (mut sender, connection) = handshake.map_err(no_answer)?;
    tokio::spawn(connection.with_upgrades());
    let response = sender.send_request(request).await.map_err(no_answer)?;
    Ok(pass_back(response, from_client, sandbox.lapse()).map(Body::new))
}

/// A connection that switches protocols lasts until `lapse`.
pub(crate) fn pass_back<B>(
    mut response: Response<B>,
    from_client: Option<OnUpgrade>,
    lapse: Lapse,
) -> Response<B> {
    let switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if let Some(from_client) = from_client.filter(|_| switching) {
        tokio::spawn(splice(from_client, hyper::upgrade::on(&mut response), lapse));
    }
    end_hop(response.headers_mut(), switching);
    // Python's http.server answers in HTTP/1.0, in which a cut body looks like a whole one.
    *response.version_mut() = Version::HTTP_11;
    response
}

async fn splice(client: OnUpgrade, server: OnUpgrade, lapse: Lapse) {
    if let Ok((client, server)) = tokio::try_join!(client, server) {
        let (mut client, mut server) = (TokioIo::new(client), TokioIo::new(server));
        tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
            () = lapse.happened() => {}
        }
    }
}

pub(crate) fn begin_hop(request: &mut Request) {
    *request.uri_mut() =
        request.uri().path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/")).into();
    if request.version() == Version::HTTP_2 {
        *request.version_mut() = Version::HTTP_11;
    }
    end_hop(request.headers_mut(), true);
}

fn readdress(request: &mut Request, host: Option<String>) {
    begin_hop(request);
    let peer = request.extensions().get::<Peer>().map(|peer| peer.address.ip().to_string());
    let headers = request.headers_mut();
    if let Some(Ok(peer)) = peer.map(HeaderValue::try_from) {
        headers.append("x-forwarded-for", peer);
    }
    if let Some(Ok(host)) = host.map(HeaderValue::try_from)
        && let Some(original) = headers.insert(HOST, host)
    {
        headers.entry("x-forwarded-host").or_insert(original);
    }
}

/// Drops the headers that describe only the connection on which they came.
fn end_hop(headers: &mut HeaderMap, may_upgrade: bool) {
    let upgrade = headers.get(UPGRADE).filter(|_| may_upgrade).cloned();
    let listed = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed = listed.flat_map(|names| names.split(',')).filter_map(|name| name.trim().parse().ok());
    for name in listed.chain(HOP_BY_HOP.map(HeaderName::from_static)).collect::<Vec<_>>() {
        headers.remove(name);
    }
    if let Some(upgrade) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, upgrade);
    }
}
