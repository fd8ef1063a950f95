//! Costs as text.

use anyhow::Result;
use hibernal_api::wire::{CostReport, IdleSandbox};
use hibernal_cost::{Comparison, GIB, Part, Priced, Sheet, Strategy, Workload, plain};

use crate::print::{self, harmless, money};

const WAYS: [&str; 3] = ["EPHEMERAL", "PERSISTENT", "HYBRID"];
const IDLE_ROWS: usize = 5;

fn strategies(comparison: &Comparison) -> [&Strategy; 3] {
    [&comparison.ephemeral, &comparison.persistent, &comparison.hybrid]
}

fn row(label: &str, cells: impl IntoIterator<Item = String>) -> Vec<String> {
    [label.into()].into_iter().chain(cells).collect()
}

fn paragraph(text: impl ToString) -> Result<()> {
    print::line(format_args!("\n{}", harmless(&text.to_string())))
}

pub(super) fn report(report: &CostReport) -> Result<()> {
    for priced in &report.priced {
        let facts = [
            priced.rates.name.clone(),
            priced.rates.date.map(|date| date.to_string()),
            priced.rates.source.clone(),
        ];
        let facts: Vec<_> = facts.into_iter().flatten().collect();
        print::line(harmless(&format!("Rates in {}: {}", priced.rates.currency, facts.join(", "))))?;
    }
    match &report.priced[..] {
        [one] => in_full(one),
        several => side_by_side(several),
    }?;
    idlers(&report.idle)
}

fn describe(work: &Workload) -> Result<()> {
    let short = |amount: f64| plain((amount * 100.0).round() / 100.0);
    paragraph(format_args!(
        "A month of 30.4 days: {} of {} workspaces get {} tasks each, of {} s active and {} s idle. A set-up takes {} s.",
        short(work.active()),
        short(work.workspaces),
        short(work.tasks),
        short(work.active_seconds),
        short(work.idle_seconds),
        short(work.setup_seconds),
    ))?;
    print::line(format_args!(
        "Each has {} vCPUs, {} GiB of memory and {} GiB of disk in use, and a task has {} workers.\n",
        short(work.cpus),
        short(work.memory_bytes / GIB),
        short(work.disk_used_bytes.unwrap_or(work.disk_bytes) / GIB),
        short(work.workers),
    ))
}

fn arithmetic(sheet: &Sheet) -> Result<()> {
    let line = |it: &hibernal_cost::Line| {
        vec![format!("  {}", it.part.title()), it.arithmetic.clone(), format!("= {}", money(it.cost))]
    };
    print::table(&[], sheet.lines.iter().map(line).collect(), usize::MAX)
}

fn in_full(Priced { measured, comparison, .. }: &Priced) -> Result<()> {
    if let Some(measured) = measured {
        let (since, until) = (print::time(measured.since), print::time(measured.until));
        paragraph(format_args!("Measured from {since} to {until}: {}", money(measured.sheet.parts.total)))?;
        arithmetic(&measured.sheet)?;
    }
    describe(&comparison.workload)?;
    let all = strategies(comparison);
    let mut rows: Vec<_> =
        Part::ALL.map(|part| row(part.title(), all.map(|it| money(it.sheet.parts.of(part))))).into();
    let optional = |amount: Option<f64>| amount.map_or("-".into(), money);
    rows.push(row("PER MONTH", all.map(|it| money(it.sheet.parts.total))));
    rows.push(row("per task", all.map(|it| optional(it.per_task))));
    rows.push(row("per successful task", all.map(|it| optional(it.per_successful_task))));
    print::table(&[&[""], &WAYS[..]].concat(), rows, 1)?;

    let has_workers = comparison.workload.workers > 0.0;
    for (name, strategy) in WAYS.into_iter().zip(all).take(if has_workers { 3 } else { 2 }) {
        paragraph(name)?;
        arithmetic(&strategy.sheet)?;
    }
    let (ephemeral, persistent) = (all[0].sheet.parts, all[1].sheet.parts);
    paragraph(format_args!(
        "Persistence saves {} s of set-up, worth {} at {} a second, and {} of idle time. It adds {} of storage and {} of lifecycle.",
        plain(comparison.setup_seconds_saved),
        money(comparison.setup_cost_saved),
        plain(comparison.compute_rate),
        money(ephemeral.idle_time - persistent.idle_time),
        money(persistent.retained_storage - ephemeral.retained_storage),
        money(persistent.lifecycle - ephemeral.lifecycle),
    ))?;
    let verdict = |what: &str, tasks: Option<u64>, most: Option<u64>| match tasks {
        _ if let Some(most) = most => {
            format!("{what} pays only up to {most} tasks a month in each active workspace.")
        }
        Some(1) => format!("{what} pays from the first task."),
        Some(tasks) => format!("{what} pays from {tasks} tasks a month in each active workspace."),
        None => format!("{what} does not pay at any number of tasks."),
    };
    print::line(verdict("It", comparison.break_even_tasks, comparison.pays_up_to_tasks))?;
    if has_workers {
        print::line(verdict(
            "A hybrid",
            comparison.hybrid_break_even_tasks,
            comparison.hybrid_pays_up_to_tasks,
        ))
    } else {
        Ok(())
    }
}

fn side_by_side(cards: &[Priced]) -> Result<()> {
    cards.iter().take(1).try_for_each(|first| describe(&first.comparison.workload))?;
    let across = |label: &str, cell: &dyn Fn(&Priced) -> String| row(label, cards.iter().map(cell));
    let mut rows = vec![across("currency", &|it| it.rates.currency.clone())];
    if cards.iter().all(|it| it.measured.is_some()) {
        rows.push(across("as measured", &|it| {
            money(it.measured.as_ref().map_or(0.0, |it| it.sheet.parts.total))
        }));
    }
    for (index, way) in WAYS.into_iter().enumerate() {
        let of = |it: &Priced| strategies(&it.comparison)[index].clone();
        rows.push(across(&format!("{way}, per month"), &|it| money(of(it).sheet.parts.total)));
        for part in
            Part::ALL.into_iter().filter(|part| cards.iter().any(|it| of(it).sheet.parts.of(*part) > 0.0))
        {
            rows.push(across(&format!("  {}", part.title()), &|it| money(of(it).sheet.parts.of(part))));
        }
        rows.push(across("  per task", &|it| of(it).per_task.map_or("-".into(), money)));
        rows.push(across("  per successful task", &|it| {
            of(it).per_successful_task.map_or("-".into(), money)
        }));
    }
    let tasks = |least: Option<u64>, most: Option<u64>| match (least, most) {
        (Some(least), Some(most)) => format!("{least} to {most}"),
        (least, _) => least.map_or("never".into(), |least| least.to_string()),
    };
    rows.push(across("tasks from which persistence pays", &|it| {
        tasks(it.comparison.break_even_tasks, it.comparison.pays_up_to_tasks)
    }));
    rows.push(across("tasks from which a hybrid pays", &|it| {
        tasks(it.comparison.hybrid_break_even_tasks, it.comparison.hybrid_pays_up_to_tasks)
    }));
    let names = cards.iter().map(|it| it.rates.name.as_deref().unwrap_or_default());
    print::table(&[""].into_iter().chain(names).collect::<Vec<_>>(), rows, 1)
}

fn idlers(idle: &[IdleSandbox]) -> Result<()> {
    if idle.is_empty() {
        return Ok(());
    }
    let row = |it: &IdleSandbox| {
        let name = it.name.clone().unwrap_or_else(|| it.id.clone());
        vec![
            name,
            it.team.clone(),
            it.owner.clone(),
            print::words(&it.state),
            print::time(it.active_at),
            money(it.monthly_cost),
        ]
    };
    print::line("")?;
    let heading = ["IDLE SANDBOX", "TEAM", "OWNER", "STATE", "LAST ACTIVE", "A MONTH AS IT IS"];
    print::table(&heading, idle.iter().take(IDLE_ROWS).map(row).collect(), 5)
}
