//! The catalog on both real databases.

#![cfg(test)]

mod meters;
mod place;

use std::sync::Arc;

use hibernal_catalog::model::{
    Command, Event, EventKind, Outcome, Reason, Sandbox, SandboxId, State, Team, Template,
};
use hibernal_catalog::{Catalog, Change, Cursor, Error, Filter, TeamChange};
use hibernal_protocol::{Exit, ExitReason, ExitStatus};
use jiff::Timestamp;
use serde_json::json;

use self::meters::*;
use self::place::Place;

macro_rules! on_both {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn on_sqlite() -> anyhow::Result<()> {
                super::$name(super::Place::sqlite()?).await
            }

            #[tokio::test]
            async fn on_postgres() -> anyhow::Result<()> {
                super::$name(super::Place::postgres().await?).await
            }
        }
    )*};
}

on_both!(
    failed_commit_changes_nothing_and_spares_those_that_share_its_transaction,
    pages_cover_sandboxes_made_in_the_same_microsecond_once_each,
    exit_is_final_but_an_interruption_is_not,
    trimming_keeps_the_newest_commands_and_their_output,
    records_outlive_the_catalogs_process_and_a_newer_format_is_refused,
    search_takes_wildcards_as_text,
    any_period_gets_its_share_of_a_meter_and_the_periods_add_up,
    work_counts_once_however_it_is_reported,
);

/// A record as format 1 stores it, which every later version has to read.
const SANDBOX: &str = include_str!("../sandbox-v1.json");

fn sandbox(name: Option<&str>) -> anyhow::Result<Sandbox> {
    Ok(Sandbox { id: SandboxId::random(), name: name.map(Into::into), ..serde_json::from_str(SANDBOX)? })
}

async fn open(place: &Place) -> anyhow::Result<Catalog> {
    let (catalog, Sandbox { template: id, team, created_at, .. }) = (place.open().await?, sandbox(None)?);
    catalog.commit(vec![Change::Teams(TeamChange::Put(Team::new(team.clone()).into()))]).await?;
    let template = Template {
        id,
        team,
        name: "base".into(),
        size: Default::default(),
        defaults: Default::default(),
        recipe: None,
        created_at,
    };
    catalog.commit(vec![Change::AddTemplate(template.into())]).await?;
    Ok(catalog)
}

fn command(id: &str, at: Timestamp) -> serde_json::Result<Command> {
    serde_json::from_value(json!({ "id": id, "pid": 3, "argv": ["true"], "user": "user", "started_at": at }))
}

fn add(sandbox: &Sandbox) -> Change {
    Change::AddSandbox(Arc::new(sandbox.clone()))
}

async fn failed_commit_changes_nothing_and_spares_those_that_share_its_transaction(
    place: Place,
) -> anyhow::Result<()> {
    let catalog = open(&place).await?;
    let [first, rival, companion, stranger] =
        [Some("work"), Some("work"), None, None].map(|name| sandbox(name).unwrap());
    let (made, refused, beside) = tokio::join!(
        catalog.commit(vec![add(&first)]),
        catalog.commit(vec![add(&companion), add(&rival)]),
        catalog.commit(vec![add(&stranger)]),
    );
    assert!(made.is_ok() && beside.is_ok() && matches!(refused, Err(Error::NameTaken)));
    assert!(catalog.sandbox(&companion.id).await?.is_none());
    assert_eq!(catalog.sandbox_named(&rival.team, "work\0").await?, None);

    let removed = Sandbox { state: State::Removed { purge_at: Timestamp::MAX }, ..first };
    catalog.commit(vec![Change::UpdateSandbox(Arc::new(removed)), add(&rival)]).await?;
    assert_eq!(catalog.sandbox_named(&rival.team, "work").await?, Some(rival.id));
    Ok(())
}

async fn pages_cover_sandboxes_made_in_the_same_microsecond_once_each(place: Place) -> anyhow::Result<()> {
    let catalog = open(&place).await?;
    let mut all = (0..25).map(|_| sandbox(None)).collect::<Result<Vec<_>, _>>()?;
    catalog.commit(all.iter().map(add).collect()).await?;
    let metadata = vec![("task".into(), "'; DROP TABLE sandboxes --".into())];
    let (mut filter, mut seen) = (Filter { oldest_first: true, metadata, ..Filter::default() }, Vec::new());
    while let page @ [.., last] = &catalog.sandboxes(&all[0].team, &filter, 4).await?[..] {
        filter.after = Cursor::after(last).to_string().parse().ok();
        seen.extend(page.iter().map(|found| found.id.to_string()));
    }
    all.sort_by_key(|made| made.id.to_string());
    assert_eq!(seen, all.iter().map(|made| made.id.to_string()).collect::<Vec<_>>());
    Ok(())
}

async fn exit_is_final_but_an_interruption_is_not(place: Place) -> anyhow::Result<()> {
    let (catalog, owner) = (open(&place).await?, sandbox(None)?);
    let running = command("c", owner.created_at)?;
    let ended =
        Some(Outcome::Ended(Exit { status: ExitStatus::Code(7), reason: ExitReason::Exited, at_ms: 0 }));
    let put = |outcome| Change::PutCommand {
        sandbox: owner.id.clone(),
        command: Command { outcome, ..running.clone() },
    };
    let interrupt = || Change::InterruptCommands { sandbox: owner.id.clone(), at: owner.created_at };
    let steps = [
        (vec![add(&owner), put(None), interrupt()], Some(Outcome::Interrupted { at: owner.created_at })),
        (vec![put(None)], None),
        (vec![put(ended), put(None), interrupt()], ended),
    ];
    for (changes, expected) in steps {
        catalog.commit(changes).await?;
        assert_eq!(catalog.command(&owner.id, &running.id).await?.unwrap().outcome, expected);
    }
    Ok(())
}

async fn trimming_keeps_the_newest_commands_and_their_output(place: Place) -> anyhow::Result<()> {
    let (catalog, owner) = (open(&place).await?, sandbox(None)?);
    let (mut changes, sandbox) = (vec![add(&owner)], || owner.id.clone());
    for (second, id) in (1..).zip(["a", "b", "c", "d"].map(|letter| letter.repeat(16))) {
        let at = Timestamp::from_second(second)?;
        let command =
            Command { outcome: (second > 1).then_some(Outcome::Interrupted { at }), ..command(&id, at)? };
        let output = serde_json::from_value(json!({ "end": 75, "pieces": [[0, "main", "x".repeat(100)]] }))?;
        changes.push(Change::PutCommand { sandbox: sandbox(), command });
        changes.push(Change::PutOutput { sandbox: sandbox(), command: id.parse()?, output });
    }
    changes.push(Change::TrimCommands { sandbox: sandbox(), keep: 2 });
    changes.push(Change::TrimOutput { sandbox: sandbox(), keep: 150 });
    catalog.commit(changes).await?;
    let mut left = Vec::new();
    for Command { id, .. } in catalog.commands(&owner.id, false, 10).await? {
        left.push(format!("{:.1}{}", id.as_str(), catalog.output(&owner.id, &id).await?.pieces.len()));
    }
    assert_eq!(left, ["d1", "c0", "a0"]);
    Ok(())
}

async fn records_outlive_the_catalogs_process_and_a_newer_format_is_refused(
    place: Place,
) -> anyhow::Result<()> {
    let owner = sandbox(None)?;
    let event = Change::AddEvent {
        sandbox: owner.id.clone(),
        event: Event::now(EventKind::Created, Reason::Requested),
    };
    open(&place).await?.commit(vec![add(&owner), event]).await?;
    let again = place.open().await?;
    assert_eq!(json!(again.sandbox(&owner.id).await?), json!(owner));
    assert_eq!(again.events(&owner.id, 0, 10).await?[0].0, 1);

    place.execute("UPDATE _sqlx_migrations SET version = 9999").await?;
    let refusal = place.open().await.unwrap_err();
    assert_eq!(refusal.root_cause().to_string(), "the catalog has format 9999, which needs a newer Hibernal");
    Ok(())
}

async fn search_takes_wildcards_as_text(place: Place) -> anyhow::Result<()> {
    let (catalog, mut all) = (open(&place).await?, [sandbox(Some("Api_v2"))?, sandbox(Some("apixv2"))?]);
    all[1].metadata.insert("note".into(), r"100% C:\Work".into());
    catalog.commit(all.iter().map(add).collect()).await?;
    for (text, expected) in
        [("I_V", Some(0)), ("%", Some(1)), (r":\work", Some(1)), (all[0].id.as_str(), Some(0)), ("\0", None)]
    {
        let filter = Filter { search: Some(text.into()), ..Filter::default() };
        let found: Vec<_> =
            catalog.sandboxes(&all[0].team, &filter, 10).await?.into_iter().map(|it| it.id).collect();
        assert_eq!(found, Vec::from_iter(expected.map(|at| all[at].id.clone())), "{text:?}");
    }
    Ok(())
}
