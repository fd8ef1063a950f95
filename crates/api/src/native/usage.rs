//! Usage and cost.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use hibernal_engine::Scope;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::sandboxes::Listing;
use super::wire::{
    CostQuery, CostReport, Overview, OverviewRow, Sandbox, UsageFormat, UsageQuery, UsageReport,
};
use crate::App;
use crate::access::{Key, LOOK};
use crate::extract::{Input, Query};
use crate::refusal::{Refusal, Result};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(usage)).routes(routes!(cost)).routes(routes!(overview))
}

/// Report what sandboxes have used in a period
///
/// It counts those that have been removed too.
#[utoipa::path(get, path = "/api/usage", params(UsageQuery), responses((status = OK, content((UsageReport = "application/json"), (String = "text/csv")))))]
async fn usage(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Query(query): Query<UsageQuery>,
) -> Result<Response> {
    let UsageQuery { by, since, until, team, sandbox, limit, format } = query;
    let by = by.map(|by| by.parse()).transpose().map_err(Refusal::invalid)?.unwrap_or_default();
    let report = app.engine.usage_report(&caller, &Scope { since, until, team, sandbox }, &by).await?;
    let limit = limit.unwrap_or(usize::MAX);
    let frame = UsageReport {
        since: report.period.since,
        until: report.period.until,
        pricing: app.engine.rates().into(),
        omitted: report.rows.len().saturating_sub(limit),
        total: report.total.into(),
        rows: Vec::new(),
    };
    let rows = report.rows.into_iter().take(limit).map(Into::into);
    Ok(super::usage_text::respond(format.unwrap_or(UsageFormat::Json), frame, rows))
}

/// Price what sandboxes have used, and compare ways of doing the same work
///
/// It changes nothing.
#[utoipa::path(post, path = "/api/cost", request_body = CostQuery, responses((status = OK, body = CostReport)))]
async fn cost(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Input(query): Input<CostQuery>,
) -> Result<Json<CostReport>> {
    let CostQuery { since, until, team, sandbox, rates, workload } = query;
    let example = rates.is_empty() && app.engine.rates().1;
    let costs = app.engine.costs(&caller, &Scope { since, until, team, sandbox }, rates, &workload).await?;
    Ok(Json(CostReport {
        priced: costs.priced,
        example,
        idle: costs.idlers.into_iter().map(Into::into).collect(),
    }))
}

/// List sandboxes with what each has cost, newest first
#[utoipa::path(get, path = "/api/overview", params(Listing), responses((status = OK, body = Overview)))]
async fn overview(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Query(query): Query<Listing>,
) -> Result<Json<Overview>> {
    let engine = &app.engine;
    let (page, counts) =
        tokio::try_join!(query.page(&app, &caller), async { Ok(engine.count_by_state(&caller).await?) })?;
    let (tabs, mut sandboxes) = (engine.tabs(&page.items).await?, Vec::new());
    for record in &page.items {
        let (cost, active_at) = tabs.get(&record.id).map(|tab| (tab.cost, tab.active_at)).unzip();
        sandboxes.push(OverviewRow {
            sandbox: Sandbox::of(record, engine.saving_of(record).await),
            cost,
            active_at,
        });
    }
    let next = page.next.map(|cursor| cursor.to_string());
    Ok(Json(Overview {
        sandboxes,
        next,
        counts: counts.into_iter().collect(),
        pricing: engine.rates().into(),
    }))
}
