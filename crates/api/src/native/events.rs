//! A sandbox's events.

use axum::Json;
use axum::response::Response;
use futures_util::TryStreamExt;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::wire::Event;
use super::{LINES, lines};
use crate::App;
use crate::access::{LOOK, Named};
use crate::extract::{DEFAULT_PAGE, Query};
use crate::refusal::Result;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(list_events)).routes(routes!(follow_events))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Page {
    /// The sequence number of the last event seen.
    #[serde(default)]
    pub(super) after: u32,
    /// From 1 to 1000; 100 by default.
    pub(super) limit: Option<u32>,
}

/// List what has happened to a sandbox, oldest first
#[utoipa::path(get, path = "/api/sandboxes/{id}/events", params(Page), responses((status = OK, body = [Event])))]
async fn list_events(Named(sandbox): Named<LOOK>, Query(page): Query<Page>) -> Result<Json<Vec<Event>>> {
    let events = sandbox.events(page.after, page.limit.unwrap_or(DEFAULT_PAGE)).await?;
    Ok(Json(events.into_iter().map(Event::from).collect()))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Place {
    /// The sequence number of the last event seen.
    #[serde(default)]
    after: u32,
}

/// Follow a sandbox's events, until it is purged
#[utoipa::path(
    get, path = "/api/sandboxes/{id}/events/stream", params(Place),
    responses((status = OK, content_type = LINES, body = Event)),
)]
async fn follow_events(Named(sandbox): Named<LOOK>, Query(place): Query<Place>) -> Response {
    lines(sandbox.follow_events(place.after).map_ok(Event::from))
}
