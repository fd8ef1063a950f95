//! A team's defaults and ceilings for its sandboxes' time.

use std::time::Duration;

use humantime::format_duration;

use crate::admission::require;
use crate::model::{Team, TeamId, TimeLimits, Wake};
use crate::{Engine, Result};

const NAMES: [&str; 3] = ["idle time", "retention", "maximum age"];

fn each(limits: TimeLimits) -> [Option<Duration>; 3] {
    [limits.idle, limits.retention, limits.max_age]
}

/// What is off, or zero, is longer than any ceiling.
fn lowered(limit: Option<Duration>, ceiling: Option<Duration>) -> Option<Duration> {
    limit.filter(|span| !span.is_zero()).into_iter().chain(ceiling).min()
}

/// Fails if a default is above its ceiling.
pub(super) fn describe(team: &Team) -> Result<Vec<String>> {
    check(team, TimeLimits::default(), team.defaults)?;
    let of = |kind, limits| {
        let fact =
            move |(name, span): (_, Option<_>)| Some(format!("{kind} {name} {}", format_duration(span?)));
        NAMES.into_iter().zip(each(limits)).filter_map(fact)
    };
    Ok(of("default", team.defaults).chain(of("longest", team.ceilings)).collect())
}

/// Looks only at what has changed.
fn check(team: &Team, old: TimeLimits, new: TimeLimits) -> Result<()> {
    for (name, ((old, new), ceiling)) in
        NAMES.into_iter().zip(each(old).into_iter().zip(each(new)).zip(each(team.ceilings)))
    {
        let Some(most) = ceiling.filter(|_| old != new) else { continue };
        require(lowered(new, ceiling) == new, || {
            format!("the {name} is at most {} in team {}, and cannot be off", format_duration(most), team.id)
        })?;
    }
    Ok(())
}

impl Engine {
    pub(crate) fn check_ceilings(&self, team: &TeamId, old: TimeLimits, new: TimeLimits) -> Result<()> {
        check(&self.teams.get(team), old, new)
    }

    /// For limits that were inherited, and not asked for.
    pub(crate) fn below_ceilings(&self, team: &TeamId, limits: TimeLimits) -> TimeLimits {
        let ceilings = self.teams.get(team).ceilings;
        TimeLimits {
            idle: lowered(limits.idle, ceilings.idle),
            retention: lowered(limits.retention, ceilings.retention),
            max_age: lowered(limits.max_age, ceilings.max_age),
        }
    }

    /// A sandbox that would not wake again gets no idle time by default.
    pub(crate) fn grant_limits(&self, team: &TeamId, asked: TimeLimits, wake: Wake) -> Result<TimeLimits> {
        self.check_ceilings(team, TimeLimits::default(), asked)?;
        let defaults = self.teams.get(team).defaults;
        let idle = match wake {
            Wake::Never => None,
            Wake::IfMemoryKept => defaults.idle,
            Wake::Always => defaults.idle.or(Some(self.settings.default_idle)),
        };
        let limits = TimeLimits {
            idle: asked.idle.or(idle),
            retention: asked.retention.or(defaults.retention),
            max_age: asked.max_age.or(defaults.max_age),
        };
        Ok(self.below_ceilings(team, limits))
    }
}
