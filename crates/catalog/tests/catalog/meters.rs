//! Meters, with entries at times of the test's choosing.

use std::time::Duration;

use hibernal_catalog::model::{Counters, Entry, Figures, Quantity, Sandbox, State, Work};
use hibernal_catalog::{Among, Catalog, Change, Period};
use jiff::Timestamp;

use super::{Place, open, sandbox};

const MINUTE: i64 = 60_000;

/// From a midnight long ago.
fn at(minutes: i64) -> Timestamp {
    Timestamp::constant(20_000 * 86_400 + 60 * minutes, 0)
}

fn enters(minutes: i64, record: &Sandbox, state: State) -> Change {
    Change::meter_since(
        at(minutes),
        record.id.clone(),
        Entry::Record(Sandbox { state, ..record.clone() }.into()),
    )
}

async fn between(catalog: &Catalog, from: i64, to: i64) -> anyhow::Result<Option<Figures>> {
    let (period, mut found) = (Period::around(at(from), Some(at(to))), None);
    catalog.usage(Among::All, period, true, |meter| found = Some(meter.figures)).await?;
    Ok(found)
}

pub(crate) async fn any_period_gets_its_share_of_a_meter_and_the_periods_add_up(
    place: Place,
) -> anyhow::Result<()> {
    let (catalog, record) = (open(&place).await?, sandbox(None)?);
    let gone = State::Purged { forget_at: Timestamp::MAX };
    let life = [
        (90, State::Running),
        (100, State::Frozen),
        (105, State::Running),
        (240, State::Stopped),
        (500, gone),
    ];
    catalog.commit(life.map(|(minutes, state)| enters(minutes, &record, state)).into()).await?;
    for from in (0..600).step_by(60) {
        for to in (from + 60..=660).step_by(60) {
            let overlap = |start: i64, end: i64| MINUTE * (end.min(to) - start.max(from)).max(0);
            let expected = [overlap(90, 100) + overlap(105, 240), overlap(100, 105), overlap(240, 500)];
            let found = between(&catalog, from, to).await?;
            let times = found.map(|it| [it[Quantity::Running], it[Quantity::Frozen], it[Quantity::Asleep]]);
            assert_eq!(times, Some(expected).filter(|_| expected != [0; 3]), "from {from} to {to}");
        }
    }
    Ok(())
}

pub(crate) async fn work_counts_once_however_it_is_reported(place: Place) -> anyhow::Result<()> {
    let (catalog, record) = (open(&place).await?, sandbox(None)?);
    let entry = |minutes, entry| Change::meter_since(at(minutes), record.id.clone(), entry);
    let work = |minutes, instance, cpu_ms, active| {
        let counters = Counters { instance, cpu_ms, sent_bytes: cpu_ms };
        entry(minutes, Entry::Work(Work { counters, active: Duration::from_mins(active), ..Work::default() }))
    };
    let setup = |minutes| entry(minutes, Entry::SetUp { from: at(1), to: at(3) });
    let changes = vec![
        enters(0, &record, State::Running),
        work(5, 1, 700, 2),
        // Late, and by a clock that has gone back.
        work(4, 1, 600, 0),
        // More than the time that has passed.
        work(6, 1, 1000, 50),
        work(10, 2, 30, 0),
        setup(10),
        setup(11),
    ];
    catalog.commit(changes).await?;
    let found = between(&catalog, 0, 60).await?.unwrap_or_default();
    let quantities =
        [Quantity::CpuUsed, Quantity::EgressBytes, Quantity::Active, Quantity::Setup, Quantity::Running];
    assert_eq!(quantities.map(|it| found[it]), [1030, 1030, 3 * MINUTE, 2 * MINUTE, 60 * MINUTE]);
    Ok(())
}
