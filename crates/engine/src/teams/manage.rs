//! Making, changing and removing teams.

use std::sync::Arc;

use hibernal_catalog::Filter;
use jiff::Timestamp;

use super::keys::{first_admin_key, revoke};
use super::{Caller, Right};
use crate::admission::{check_limits, check_page, require};
use crate::model::{ApiKey, Event, EventKind, Quota, Size, StateKind, Team, TeamId, TimeLimits};
use crate::{Engine, Error, ErrorKind, Result, store};

const MAX_NAME: usize = 40;

#[derive(Debug, Clone)]
pub struct NewTeam {
    pub name: String,
    /// Of the caller's team. The new one gets copies.
    pub templates: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub struct TeamSettings {
    pub quota: Quota,
    pub defaults: TimeLimits,
    pub ceilings: TimeLimits,
}

impl Engine {
    /// By default the caller's own. Only an operator sees others.
    pub fn team(&self, caller: &Caller, name: Option<&str>) -> Result<Arc<Team>> {
        let name = name.unwrap_or(caller.team.as_str());
        let found = self.teams(caller).into_iter().find(|team| team.id.as_str() == name);
        found.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("team {name:?} was not found")))
    }

    pub fn teams(&self, caller: &Caller) -> Vec<Arc<Team>> {
        let mut all = self.teams.all();
        all.retain(|team| {
            team.removed_at.is_none() && (team.id == caller.team || caller.right() == Right::Operate)
        });
        all
    }

    /// Oldest first.
    pub async fn team_events(&self, team: &Team, after: u32, limit: u32) -> Result<Vec<(u32, Event)>> {
        check_page(limit)?;
        Ok(self.catalog.team_events(&team.id, after, limit).await?)
    }

    /// Returns the text of its first admin key too.
    pub async fn create_team(
        self: &Arc<Self>,
        caller: &Caller,
        NewTeam { name, templates }: NewTeam,
        change: impl FnOnce(&mut TeamSettings) + Send + 'static,
    ) -> Result<(Arc<Team>, String)> {
        caller.require(Right::Operate)?;
        let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        require(is_plain && (1..=MAX_NAME).contains(&name.len()) && !name.starts_with('-'), || {
            format!(
                "a team's name has up to {MAX_NAME} lower-case letters, digits and hyphens, unlike {name:?}"
            )
        })?;
        self.saver.require_complete(format_args!("team {name:?}"))?;
        let (engine, caller, id) = (self.clone(), caller.clone(), TeamId::from(name.as_str()));
        self.finish(async move {
            let (_in_use, mut copies) = (engine.template_use.read().await, Vec::new());
            for reference in &templates {
                copies.push(engine.copy_template(&caller, reference).await?);
            }
            let ((key, text), maker) = (first_admin_key(), caller.clone());
            let size = Size(copies.iter().map(|(_, template)| template.size.0).sum());
            let fill = move |engine: &Engine, team: &mut Team| {
                if engine.teams.find(&team.id).is_some() {
                    let message = format!("a team is or was called {name:?}, and a name is given only once");
                    return Err(Error::new(ErrorKind::AlreadyExists, message));
                }
                team.keys.push(ApiKey { expires_at: maker.key.expires_at, ..key });
                let event = maker.did(EventKind::TeamCreated, apply(&maker, team, change)?);
                require(team.quota.disk.is_none_or(|most| size <= most), || {
                    format!("the templates take {size}, which is more than the quota of disk")
                })?;
                Ok(((), vec![event]))
            };
            engine.change_team(&id, fill).await?;
            for copy in copies {
                engine.give_template(&id, copy).await?;
            }
            engine.log_act(&caller, EventKind::TeamCreated, id.to_string()).await?;
            Ok((engine.teams.get(&id), text))
        })
        .await
    }

    /// Sandboxes that exist are left as they are.
    pub async fn change_team_settings(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        change: impl FnOnce(&mut TeamSettings) + Send + 'static,
    ) -> Result<Arc<Team>> {
        let (id, caller) = (self.team(caller, Some(name))?.id.clone(), caller.clone());
        caller.require(Right::Administer)?;
        let change = move |_: &Engine, team: &mut Team| {
            Ok(((), vec![caller.did(EventKind::TeamChanged, apply(&caller, team, change)?)]))
        };
        self.change_team(&id, change).await.map(|()| self.teams.get(&id))
    }

    /// Its keys, secrets and templates go with it. It must have nothing else.
    pub async fn remove_team(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<()> {
        let id = self.team(caller, Some(name))?.id.clone();
        caller.require(Right::Operate)?;
        let states = StateKind::PRESENT.into_iter().chain([StateKind::Removed]).collect();
        let obstacle = match () {
            () if id == TeamId::default() => "is the operator's",
            () if !self
                .catalog
                .sandboxes(&id, &Filter { states, ..Filter::default() }, 1)
                .await?
                .is_empty() =>
            {
                "has sandboxes that are not purged"
            }
            () if !self.catalog.snapshots(&id, None, None, 1).await?.is_empty() => "has snapshots",
            () if !self.catalog.volumes(&id).await?.is_empty() => "has volumes",
            () => "",
        };
        if !obstacle.is_empty() {
            return Err(Error::new(ErrorKind::Conflict, format!("team {name:?} {obstacle}, so it stays")));
        }
        let event = caller.did(EventKind::TeamRemoved, name);
        let end = |_: &Engine, team: &mut Team| {
            revoke(team, |_| true);
            team.secrets.clear();
            (team.authority, team.removed_at) = (None, Some(Timestamp::now()));
            Ok(((), vec![event]))
        };
        self.change_team(&id, end).await?;
        self.untag_all(&id).await?;
        self.log_act(caller, EventKind::TeamRemoved, name.into()).await?;
        self.await_store(store::of_team(&id)).await
    }
}

/// Returns what an event says of the change.
fn apply(caller: &Caller, team: &mut Team, change: impl FnOnce(&mut TeamSettings)) -> Result<String> {
    let mut new = TeamSettings { quota: team.quota, defaults: team.defaults, ceilings: team.ceilings };
    change(&mut new);
    if new.quota != team.quota {
        caller.require(Right::Operate)?;
    }
    require(new.quota.requests_per_second != Some(0), || {
        "a rate limit is at least one request a second".into()
    })?;
    check_limits(new.defaults).and(check_limits(new.ceilings))?;
    (team.quota, team.defaults, team.ceilings) = (new.quota, new.defaults, new.ceilings);
    let mut facts = super::quota::describe(&new.quota);
    facts.extend(super::limits::describe(team)?);
    Ok(if facts.is_empty() { "no limits".into() } else { facts.join(", ") })
}
