//! The network policy.

use axum::routing::get;
use axum::{Json, Router};
use hibernal_engine::model::{Destination, Hosts, Policy, Rule};
use hibernal_engine::{EgressChange, Sandbox};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::endpoints::Opened;
use crate::App;
use crate::access::LOOK;
use crate::extract::{Input, Items};
use crate::refusal::{Refusal, Result};

/// Far above what the engine takes. It bounds the work that is done before the engine is asked.
const MAX_RULES: usize = 4096;

pub(super) fn routes() -> Router<App> {
    Router::new().route("/v1/sandboxes/{id}/networkpolicy", get(show).put(replace).patch(add).delete(remove))
}

pub(super) fn sidecar_routes() -> Router<App> {
    Router::new().route("/policy", get(show).put(replace).patch(add).delete(remove))
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Allow,
    Deny,
}

impl Action {
    fn of(allows: bool) -> Self {
        if allows { Self::Allow } else { Self::Deny }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct NetworkPolicy {
    default_action: Option<Action>,
    egress: Option<Vec<NetworkRule>>,
}

#[derive(Serialize, Deserialize)]
struct NetworkRule {
    action: Action,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ports: Option<Vec<u16>>,
}

fn require_few(count: usize) -> Result<()> {
    (count <= MAX_RULES)
        .then_some(())
        .ok_or_else(|| Refusal::invalid("the request has too many rules or ports"))
}

fn translate(given: Vec<NetworkRule>) -> Result<Vec<Rule>> {
    let mut rules = Vec::new();
    for NetworkRule { action, target, ports } in given {
        let ports = ports.unwrap_or_default();
        require_few(rules.len() + ports.len())?;
        if ports.contains(&0) || (target.is_none() && ports.is_empty()) {
            return Err(Refusal::invalid("a rule needs a target, or ports from 1 to 65535, or both"));
        }
        let to: Destination = target.as_deref().unwrap_or("*").parse().map_err(Refusal::invalid)?;
        let each = ports.iter().map(|port| Destination { ports: *port..=*port, ..to.clone() });
        let whole = ports.is_empty().then(|| to.clone());
        rules.extend(each.chain(whole).map(if action == Action::Allow { Rule::Allow } else { Rule::Deny }));
    }
    Ok(rules)
}

impl NetworkPolicy {
    pub(super) fn translate(self) -> Result<Policy> {
        let allows_rest = match self.default_action {
            Some(action) => action == Action::Allow,
            // OpenSandbox takes an empty object for no policy.
            None => self.egress.is_none(),
        };
        Ok(Policy { rules: translate(self.egress.unwrap_or_default())?, allows_rest })
    }

    /// A range of ports, which only another API can set, is shown in the target.
    fn of(policy: &Policy) -> Self {
        let single = |rule: &Rule| {
            Some(*rule.destination().ports.start()).filter(|it| it == rule.destination().ports.end())
        };
        let go_together = |one: &Rule, other: &Rule| {
            single(one).and(single(other)).is_some()
                && (one.allows(), &one.destination().hosts) == (other.allows(), &other.destination().hosts)
        };
        let describe = |rules: &[Rule]| {
            let (to, ports) = (rules[0].destination(), rules.iter().map(single).collect::<Option<Vec<_>>>());
            let target = match (&ports, &to.hosts) {
                (None, _) => Some(to.to_string()),
                (_, Hosts::All) => None,
                _ => Some(Destination { ports: 0..=u16::MAX, ..to.clone() }.to_string()),
            };
            NetworkRule { action: Action::of(rules[0].allows()), target, ports }
        };
        let egress = policy.rules.chunk_by(go_together).map(describe).collect();
        Self { default_action: Some(Action::of(policy.allows_rest)), egress: Some(egress) }
    }
}

fn status(sandbox: &Sandbox) -> Json<Value> {
    let policy = &sandbox.record().egress.policy;
    let mode = match (policy.rules.is_empty(), policy.allows_rest) {
        (true, true) => "allow_all",
        (true, false) => "deny_all",
        _ => "enforcing",
    };
    Json(json!({ "status": "ok", "mode": mode, "policy": NetworkPolicy::of(policy) }))
}

async fn edit(sandbox: Sandbox, edit: Box<dyn FnOnce(&mut Policy) + Send>) -> Result<Json<Value>> {
    let change = |sandbox: &Sandbox| {
        let mut policy = sandbox.record().egress.policy.clone();
        edit(&mut policy);
        Ok(EgressChange { policy: Some(policy), ..EgressChange::default() })
    };
    sandbox.edit_egress(change).await?;
    Ok(status(&sandbox))
}

async fn show(Opened(sandbox): Opened<LOOK>) -> Json<Value> {
    status(&sandbox)
}

async fn replace(Opened(sandbox): Opened, Input(given): Input<NetworkPolicy>) -> Result<Json<Value>> {
    let new = given.translate()?;
    edit(sandbox, Box::new(|policy| *policy = new)).await
}

/// New rules go first, and take the place of those for the same destination.
async fn add(Opened(sandbox): Opened, Items(given): Items<NetworkRule>) -> Result<Json<Value>> {
    let new = translate(given)?;
    let prepend = |policy: &mut Policy| {
        policy.rules.retain(|old| new.iter().all(|new| new.destination() != old.destination()));
        policy.rules.splice(..0, new);
    };
    edit(sandbox, Box::new(prepend)).await
}

async fn remove(Opened(sandbox): Opened, Items(targets): Items<Destination>) -> Result<Json<Value>> {
    require_few(targets.len())?;
    let is_meant = move |to: &Destination| {
        targets.iter().any(|it| it == to || (it.has_all_ports() && it.hosts == to.hosts))
    };
    edit(sandbox, Box::new(move |policy| policy.rules.retain(|rule| !is_meant(rule.destination())))).await
}
