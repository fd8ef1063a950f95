//! Sending a request on to the node that the engine names for it.
//!
//! Every request is tried here first, so no list of routes has to say which are another node's.

mod links;
mod tape;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, Version};
use axum::response::{IntoResponse, Response};
use futures_util::TryStreamExt;
use hibernal_engine::{Ask, Engine, Error, ErrorKind, Lapse, Peering, after_hops};
use hyper::body::{Body as _, Incoming};
use hyper::upgrade::OnUpgrade;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;

use self::links::{Asker, Failure, Links};
use self::tape::Tape;
use crate::access::{Pass, Repeated};
use crate::body::{answer_until_lapse, streamed};
use crate::extract::{header, parse_json, whole};
use crate::refusal::Refusal;
use crate::route::{Peer, Routes};
use crate::{proxy, wire};

/// It counts only on a connection from a node. A request there that lacks it is an [`Ask`], or a ping.
const HOP_HEADER: &str = "hibernal-hop";
/// A sandbox may move while its request is on the way, and nodes may disagree for a second.
const MOST_HOPS: u8 = 4;
const RETRY: Duration = Duration::from_millis(200);

/// Marks an answer that stands only if the node at this address cannot be reached.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Elsewhere(pub(crate) SocketAddr);

#[derive(Serialize, Deserialize)]
struct Hop {
    count: u8,
    client: Peer,
}

#[derive(Debug)]
pub(crate) struct Forwarder {
    engine: Arc<Engine>,
    links: Arc<Links>,
    patience: Duration,
}

impl Forwarder {
    pub(crate) fn new(engine: &Arc<Engine>, Peering { tls, patience }: Peering) -> Self {
        let links = Links::new(tls);
        engine.use_peers(Arc::new(Asker(links.clone())));
        Self { engine: engine.clone(), links, patience }
    }

    pub(crate) async fn answer_client(
        &self,
        routes: &Routes,
        request: Request,
        client: Peer,
        pass: Pass,
    ) -> Response {
        self.answer(routes, request, Hop { count: 0, client }, pass).await
    }

    pub(crate) async fn answer_node(&self, routes: &Routes, mut request: Request, pass: Pass) -> Response {
        let _trusted = pass.another_granted(Lapse::default());
        match header(request.headers(), HOP_HEADER).map(|hop| parse_json(hop.as_bytes())) {
            Some(Ok(hop)) => {
                request.headers_mut().remove(HOP_HEADER);
                self.answer(routes, request, hop, pass).await
            }
            Some(Err(refusal)) => refusal.into_response(),
            None if request.method() == Method::HEAD => StatusCode::NO_CONTENT.into_response(),
            None => {
                let ask =
                    async { serde_json::from_slice::<Ask>(&whole(request.into_body()).await.ok()?).ok() };
                let answer = match ask.await {
                    Some(ask) => self.engine.answer(ask).await,
                    None => Err(Error::invalid(
                        "another node is too old for this; try again once all are upgraded",
                    )),
                };
                Json(answer).into_response()
            }
        }
    }

    /// Where nothing can have reached the other node, the request waits for it to come back or be replaced.
    async fn answer(&self, routes: &Routes, request: Request, hop: Hop, first: Pass) -> Response {
        let ((mut head, body), until) = (request.into_parts(), Instant::now() + self.patience);
        let (tape, mut _waiting) = (Tape::new(body), None);
        loop {
            let own = routes.answer_here(
                Request::from_parts(head.clone(), tape.play()),
                hop.client,
                first.another(),
            );
            let refusal = after_hops(hop.count, Box::pin(own)).await;
            let address = match refusal.extensions().get() {
                Some(&Elsewhere(address)) if hop.count < MOST_HOPS && tape.is_whole() => address,
                _ => return refusal,
            };
            head.extensions.insert(Repeated);
            let parting = self.engine.parting(address);
            let pass = _waiting.insert(first.another_granted(parting.clone())).clone();
            let send = async {
                let link = tokio::select! {
                    link = self.links.open(address) => link?,
                    () = parting.clone().happened() => return Err(Failure::Unsent),
                };
                tokio::select! {
                    sent = self.links.send(address, link, onward(&head, tape.play_out(), &hop)) => sent,
                    () = parting.clone().happened() => Err(Failure::Unanswered),
                }
            };
            match send.await {
                Ok(response) => {
                    return back(response, &head, parting).map(|body| answer_until_lapse(body, pass));
                }
                Err(Failure::Unsent) if Instant::now() < until && tape.is_whole() => {
                    tokio::time::sleep(RETRY).await
                }
                Err(Failure::Unsent) => return refusal,
                Err(Failure::Unanswered) => return unanswered(),
            }
        }
    }
}

fn onward(head: &Parts, body: Body, hop: &Hop) -> Request {
    let mut request = Request::from_parts(head.clone(), body);
    proxy::begin_hop(&mut request);
    *request.version_mut() = Version::HTTP_11;
    let hop = json!(Hop { count: hop.count + 1, client: hop.client }).to_string();
    request.headers_mut().insert(HOP_HEADER, hop.parse().unwrap_or(HeaderValue::from_static("")));
    request
}

fn back(response: Response<Incoming>, head: &Parts, parting: Lapse) -> Response {
    let cut = |error: axum::Error| Error::new(ErrorKind::Interrupted, error.to_string());
    proxy::pass_back(response, head.extensions.get::<OnUpgrade>().cloned(), parting).map(|body| {
        let (has_length, body) = (body.size_hint().exact().is_some(), Body::new(body));
        if has_length { body } else { streamed(body.into_data_stream().map_err(cut)) }
    })
}

/// It is no 503, which tells a client that the same request is safe. Every API finds the fields of its errors in it.
fn unanswered() -> Response {
    let message = "the node that had the request has gone silent, so it may or may not have been carried out";
    let mut problem = json!(wire::Problem::of(Refusal::new(StatusCode::GATEWAY_TIMEOUT, message)));
    problem["message"] = message.into();
    (StatusCode::GATEWAY_TIMEOUT, Json(problem)).into_response()
}
