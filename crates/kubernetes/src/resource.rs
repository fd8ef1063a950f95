//! The Sandbox resource: following it, keeping it until its sandbox is removed, and reporting in its status.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::runtime::controller::{self, Action, Controller};
use kube::runtime::finalizer::{Event, finalizer};
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const FINALIZER: &str = "hibernal.dev/sandbox";
/// A sandbox also changes without its resource, as when it falls asleep or moves.
const RESYNC: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);
const PARALLEL: u16 = 32;

#[derive(Debug)]
pub struct Wanted {
    pub name: String,
    /// No other resource has had it.
    pub uid: String,
    pub spec: Value,
    /// The sandbox that was made for it, if that is noted yet.
    pub id: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Found {
    pub id: Option<String>,
    pub state: Option<String>,
    pub node: Option<String>,
}

#[derive(Debug)]
pub struct Verdict {
    pub kind: &'static str,
    pub holds: bool,
    /// In CamelCase.
    pub reason: String,
    pub message: String,
}

/// Both can be repeated.
pub trait Keeper: Send + Sync + 'static {
    /// Brings the sandbox nearer to what is wanted.
    fn converge(&self, wanted: &Wanted) -> impl Future<Output = (Found, Vec<Verdict>)> + Send;

    fn remove(&self, wanted: &Wanted) -> impl Future<Output = Result<()>> + Send;
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Status {
    #[serde(flatten)]
    found: Found,
    #[serde(default)]
    conditions: Vec<Condition>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct Failed(#[from] anyhow::Error);

/// Looks after the resources of its own namespace, until the process is told to end.
pub async fn control(keeper: impl Keeper) -> Result<()> {
    let kind = GroupVersionKind::gvk("hibernal.dev", "v1alpha1", "Sandbox");
    let kind = ApiResource::from_gvk_with_plural(&kind, "sandboxes");
    let api = Api::default_namespaced_with(crate::client().await?, &kind);
    let step = async |object, context: Arc<(Api<DynamicObject>, _)>| {
        finalizer(&context.0, FINALIZER, object, |event| async {
            Ok::<_, Failed>(act(&context, event).await?)
        })
        .await
    };
    let outcomes = Controller::new_with(api.clone(), watcher::Config::default(), kind)
        .with_config(controller::Config::default().concurrency(PARALLEL))
        .shutdown_on_signal()
        .run(step, |_, _, _| Action::requeue(RETRY), Arc::new((api, keeper)));
    let tell = async |outcome| match outcome {
        Ok(_) | Err(controller::Error::ObjectNotFound(_)) => {}
        Err(error) => tracing::warn!("{:#}", anyhow::Error::from(error)),
    };
    outcomes.for_each(tell).await;
    Ok(())
}

async fn act(
    (api, keeper): &(Api<DynamicObject>, impl Keeper),
    event: Event<DynamicObject>,
) -> Result<Action> {
    let (Event::Apply(object) | Event::Cleanup(object)) = &event;
    let before = Option::<Status>::deserialize(&object.data["status"])?.unwrap_or_default();
    let wanted = Wanted {
        name: object.name_any(),
        uid: object.uid().context("the resource has no uid")?,
        spec: object.data["spec"].clone(),
        id: before.found.id.clone(),
    };
    if let Event::Cleanup(_) = event {
        return keeper.remove(&wanted).await.map(|()| Action::await_change());
    }
    let (found, verdicts) = keeper.converge(&wanted).await;
    let describe = |Verdict { kind, holds, reason, message }| {
        let status = if holds { "True" } else { "False" };
        let same = before.conditions.iter().find(|old| old.type_ == kind && old.status == status);
        Condition {
            type_: kind.into(),
            status: status.into(),
            reason,
            message,
            observed_generation: object.metadata.generation,
            last_transition_time: same.map_or(Time(Timestamp::now()), |old| old.last_transition_time.clone()),
        }
    };
    let status = Status { found, conditions: verdicts.into_iter().map(describe).collect() };
    if status != before {
        let change = Patch::Merge(json!({ "metadata": { "uid": wanted.uid }, "status": status }));
        api.patch_status(&wanted.name, &PatchParams::default(), &change).await?;
    }
    Ok(Action::requeue(RESYNC))
}
