//! Recovering a team, of which this server may have a record of its own.

use std::sync::Arc;

use hibernal_catalog::{Change, TemplateChange};

use super::{Head, Recovered, Stored, TeamSave, definition, tree};
use crate::model::{Event, Team};
use crate::teams::merge_keys;
use crate::{Engine, Result};

impl Engine {
    pub(super) async fn adopt_team(self: &Arc<Self>, head: &Head, report: &mut Recovered) -> Result<()> {
        let Head { address, commit, .. } = head;
        let TeamSave { team: saved, mut events, templates, tags } = definition(address, commit)?;
        let (id, known) = (saved.id.clone(), self.catalog.team_events(&saved.id, 0, u32::MAX).await?);
        let known: std::collections::HashSet<_> = known.into_iter().map(|(_, event)| event.at).collect();
        events.retain(|event: &Event| !known.contains(&event.at));
        self.change_team(&id, move |_, team| Ok((merge(team, saved), events))).await?;

        let mut changes = Vec::new();
        for template in &templates {
            let stored = Stored::remote(address, tree(address, commit, &template.id.to_string())?, None);
            changes.push(stored.put(template.id)?);
        }
        report.templates += tags.len();
        changes.extend(templates.into_iter().map(|template| Change::AddTemplate(template.into())));
        changes.extend(tags.into_iter().map(|tag| Change::Templates(TemplateChange::Tag(tag))));
        Ok(self.catalog.commit(changes).await?)
    }
}

/// The store's word holds, but for keys, and for the secrets of a team that only shares its name with the saved one.
fn merge(team: &mut Team, mut saved: Team) {
    merge_keys(team, std::mem::take(&mut saved.keys));
    let own = std::mem::replace(team, saved);
    if own.created_at != team.created_at {
        for (name, secret) in own.secrets {
            team.secrets.entry(name).or_insert(secret);
        }
    }
    (team.keys, team.authority) = (own.keys, team.authority.take().or(own.authority));
}
