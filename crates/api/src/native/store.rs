//! Work on the store as a whole.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use futures_util::{FutureExt, stream};
use hibernal_engine::{Error, Progress};
use serde::Serialize;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::wire::{Collected, Recover, Recovered, Verified, Verify, Work};
use super::{LINES, lines};
use crate::App;
use crate::access::{Key, OPERATE};
use crate::extract::Input;
use crate::refusal::Result;

const REPORT_EVERY: Duration = Duration::from_millis(500);

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(recover)).routes(routes!(verify)).routes(routes!(collect))
}

/// Work that fails before its first report gets a status of its own.
async fn reporting<R: Serialize + Send + 'static, T: Into<R>, F>(
    work: impl FnOnce(Arc<Progress>) -> F,
) -> Result<Response>
where
    F: Future<Output = std::result::Result<T, Error>> + Send + 'static,
{
    let progress = Arc::<Progress>::default();
    let mut work = work(progress.clone())
        .map(|result| result.map(|report| Work::<R>::Done { report: report.into() }))
        .boxed();
    if let Ok(done) = tokio::time::timeout(REPORT_EVERY, &mut work).await {
        return Ok(lines(stream::iter([Ok(done?)])));
    }
    Ok(lines(stream::unfold(Some(work), move |work| {
        let progress = progress.clone();
        async move {
            let mut work = work?;
            let finished = tokio::time::timeout(REPORT_EVERY, &mut work).await;
            let (done, total) = progress.get();
            Some(finished.map_or((Ok(Work::Progress { done, total }), Some(work)), |result| (result, None)))
        }
    })))
}

/// Take over all that the store holds
///
/// The server that had it can no longer save. Progress counts the bytes that are fetched.
#[utoipa::path(
    post, path = "/api/store/recover", request_body = Recover,
    responses((status = OK, body = Work<Recovered>, content_type = LINES)),
)]
async fn recover(
    State(app): State<App>,
    Key(caller): Key<OPERATE>,
    Input(request): Input<Recover>,
) -> Result<Response> {
    let Recover { rehearse, prefetch, master_key } = request;
    let options = hibernal_engine::Recover { rehearse, prefetch, master_key };
    reporting::<Recovered, _, _>(
        |progress| async move { app.engine.recover(caller, options, progress).await },
    )
    .await
}

/// Read every save back, and check it
///
/// Progress counts the bytes that are read.
#[utoipa::path(
    post, path = "/api/store/verify", request_body = Verify,
    responses((status = OK, body = Work<Verified>, content_type = LINES)),
)]
async fn verify(
    State(app): State<App>,
    Key(caller): Key<OPERATE>,
    Input(request): Input<Verify>,
) -> Result<Response> {
    reporting::<Verified, _, _>(|progress| async move {
        app.engine.verify(caller, request.repair, progress).await
    })
    .await
}

/// Thin history, and delete what no save needs
///
/// The server also does this by itself. Progress counts saves.
#[utoipa::path(post, path = "/api/store/gc", responses((status = OK, body = Work<Collected>, content_type = LINES)))]
async fn collect(State(app): State<App>, _: Key<OPERATE>) -> Result<Response> {
    reporting::<Collected, _, _>(|progress| async move { app.engine.collect(progress).await }).await
}
