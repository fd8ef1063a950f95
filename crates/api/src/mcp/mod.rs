//! The MCP server. Its tools run in the server, at `/mcp`; over stdio they are only passed on to there.
//!
//! It keeps no session: each call names its workspace, so a restart of the server ends nothing.

mod commands;
mod files;
mod tools;
mod workspaces;

use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::any;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use hibernal_engine::{after_hops, hops};
use rmcp::model::{
    CacheScope, CallToolResponse, ContentBlock, Implementation, ListToolsResult, PaginatedRequestParams,
    ProtocolVersion, ServerCapabilities, ServerConfig,
};
pub use rmcp::model::{CallToolRequestParams as Call, CallToolResult as Answer};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};

use crate::access::AnyKey;
use crate::extract::{MAX_MESSAGE, whole};
use crate::refusal::{Refusal, Result};
use crate::{App, native};

const INSTRUCTIONS: &str = "A workspace is a Linux machine of your own that keeps its files and processes \
    for as long as you like. Open one by name, then give that name to the other tools. It sleeps when idle and \
    wakes when used. Take a snapshot before a risky step, and fork to try several things side by side.";

#[derive(Clone)]
struct Server(Arc<dyn Fn(Call) -> BoxFuture<'static, Answer> + Send + Sync>);

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("hibernal", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> std::result::Result<ListToolsResult, ErrorData> {
        let mut list = ListToolsResult::with_all_items(tools::describe());
        if context.protocol_version().is_some_and(|version| version >= ProtocolVersion::V_2026_07_28) {
            (list.ttl_ms, list.cache_scope) = (Some(0), Some(CacheScope::Public));
        }
        Ok(list)
    }

    async fn call_tool(
        &self,
        call: Call,
        context: RequestContext<RoleServer>,
    ) -> std::result::Result<CallToolResponse, ErrorData> {
        if !tools::exists(&call.name) {
            return Err(ErrorData::invalid_params(format!("there is no tool {:?}", call.name), None));
        }
        let answer = context.ct.run_until_cancelled((self.0)(call)).await;
        Ok(answer.unwrap_or_else(|| failure("the call was cancelled".into())).into())
    }
}

fn failure(message: String) -> Answer {
    Answer::error(vec![ContentBlock::text(message)])
}

pub(crate) fn router(app: &App) -> Router {
    Router::new()
        .route("/mcp", any(serve_http))
        .with_state(app.clone())
        .layer(map_response(native::shape_errors))
}

async fn serve_http(State(app): State<App>, AnyKey(caller): AnyKey, request: Request) -> Result<Response> {
    let (head, body) = request.into_parts();
    let request = Request::from_parts(head, Body::from(whole(body).await?));
    // The call runs in a task of its own, and can end only in a tool's result.
    let (hops, elsewhere) = (hops(), Arc::new(OnceLock::<Refusal>::new()));
    let note = elsewhere.clone();
    let server = Server(Arc::new(move |call| {
        let note = note.clone();
        let keep = move |refusal| failure(note.get_or_init(|| refusal).message.clone());
        after_hops(hops, tools::call(app.clone(), caller.clone(), call)).unwrap_or_else(keep).boxed()
    }));
    // A page that has rebound its name to this address still has no key, so any host will do.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_MESSAGE)
        .disable_allowed_hosts();
    let service = StreamableHttpService::new(
        move || Ok(server.clone()),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    let response = service.handle(request).await.map(Body::new);
    elsewhere.get().cloned().map_or(Ok(response), Err)
}

/// Until the client closes standard input.
pub async fn serve_stdio<F>(forward: impl Fn(Call) -> F + Send + Sync + 'static) -> anyhow::Result<()>
where
    F: Future<Output = anyhow::Result<Answer>> + Send + 'static,
{
    let call =
        move |call| forward(call).map(|it| it.unwrap_or_else(|error| failure(format!("{error:#}")))).boxed();
    Server(Arc::new(call)).serve(rmcp::transport::stdio()).await?.waiting().await?;
    Ok(())
}
