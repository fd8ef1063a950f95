//! The list of tools, and what every call goes through.

use std::sync::LazyLock;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hibernal_engine::{Caller, News, Right, Sandbox};
use rmcp::handler::server::common::schema_for_input;
use rmcp::model::{self, ContentBlock, ToolAnnotations};
use rmcp::schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Answer, Call, commands, files, workspaces};
use crate::App;
use crate::refusal::{Refusal, Result};

/// The most text that one result holds, in bytes.
pub(super) const PAGE: usize = 16 << 10;

/// A tool is the type of its arguments.
pub(super) trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &str;
    const DESCRIPTION: &str;
    const EFFECT: Effect;

    fn call(self, visit: &mut Visit) -> impl Future<Output = Result<String>> + Send;
}

/// By this a client decides whether to ask its user first.
#[derive(PartialEq)]
pub(super) enum Effect {
    Reads,
    Adds,
    Changes,
}

/// One call.
pub(super) struct Visit {
    pub(super) app: App,
    pub(super) caller: Caller,
    entered: Option<Sandbox>,
}

impl Visit {
    /// Whatever the call then gives, it tells what has happened to this sandbox.
    pub(super) async fn enter(&mut self, workspace: &str, right: Right) -> Result<Sandbox> {
        let sandbox = self.app.engine.sandbox(&self.caller, workspace).await?.present()?;
        sandbox.require(right)?;
        Ok(self.entered.insert(sandbox).clone())
    }
}

type Runner = for<'a> fn(&'a mut Visit, Value) -> BoxFuture<'a, Result<String>>;

fn entry<T: Tool>() -> (model::Tool, Runner) {
    let schema = schema_for_input::<T>().expect("the arguments of a tool are a struct");
    let hints = ToolAnnotations::new()
        .read_only(T::EFFECT == Effect::Reads)
        .destructive(T::EFFECT == Effect::Changes);
    let run: Runner = |visit, arguments| {
        let unfit = |error| Refusal::invalid(format!("the arguments are malformed: {error}"));
        async move { serde_path_to_error::deserialize::<_, T>(arguments).map_err(unfit)?.call(visit).await }
            .boxed()
    };
    (model::Tool::new(T::NAME, T::DESCRIPTION, schema).with_annotations(hints), run)
}

static TOOLS: LazyLock<[(model::Tool, Runner); 12]> = LazyLock::new(|| {
    [
        entry::<workspaces::Open>(),
        entry::<workspaces::Workspaces>(),
        entry::<commands::Run>(),
        entry::<commands::ReadOutput>(),
        entry::<files::Read>(),
        entry::<files::Write>(),
        entry::<files::Edit>(),
        entry::<files::List>(),
        entry::<workspaces::Snapshot>(),
        entry::<workspaces::Fork>(),
        entry::<workspaces::Rollback>(),
        entry::<workspaces::PortUrl>(),
    ]
});

pub(super) fn describe() -> Vec<model::Tool> {
    TOOLS.iter().map(|(tool, _)| tool.clone()).collect()
}

fn find(name: &str) -> Option<Runner> {
    TOOLS.iter().find(|(tool, _)| tool.name == name).map(|(_, run)| *run)
}

pub(super) fn exists(name: &str) -> bool {
    find(name).is_some()
}

/// Fails only for a call that is another node's.
pub(super) async fn call(app: App, caller: Caller, call: Call) -> Result<Answer> {
    let Some(run) = find(&call.name) else { return Ok(super::failure("there is no such tool".into())) };
    let (lapse, mut visit) = (caller.lapse(), Visit { app, caller, entered: None });
    let result = tokio::select! {
        result = run(&mut visit, call.arguments.unwrap_or_default().into()) => result,
        () = lapse.happened() => return Ok(super::failure("the API key has ended".into())),
    };
    // Only now, since the call itself may have woken the sandbox and found its memory gone.
    let news = match visit.entered {
        // What cannot be marked as told is told next time.
        Some(sandbox) => sandbox.take_news().await.ok().flatten().map(tell),
        None => None,
    };
    let content = |text: String| news.into_iter().chain([text]).map(ContentBlock::text).collect();
    match result {
        Ok(text) => Ok(Answer::success(content(text))),
        Err(refusal) if refusal.elsewhere().is_some() => Err(refusal),
        Err(refusal) => Ok(Answer::error(content(refusal.message))),
    }
}

fn tell(News { has_booted, recovery }: News) -> String {
    let what = match recovery {
        Some(recovery) if has_booted && recovery.save.as_ref().is_some_and(|save| save.memory) => {
            format!("{recovery} It has been booted since, so they are gone now.")
        }
        Some(recovery) => recovery.to_string(),
        None => {
            "It was booted, so its earlier processes and all in their memory are gone. Its files were kept."
                .into()
        }
    };
    format!(
        "NOTICE: this workspace has changed since you last used it. {what} Check its state before you go on."
    )
}
