//! Moving a catalog from SQLite to PostgreSQL.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use serde_json::{Map, Value};
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AssertSqlSafe, Column, Connection, Row, query, query_scalar};

use crate::model::NodeId;
use crate::postgres::Serial;
use crate::{Database, sqlite};

/// Bytes of rows in one statement.
const BATCH: usize = 4 << 20;

/// No server may be using the directory. `progress` is told each table's name and how many of its rows are copied.
/// Until the last step the old catalog is the one that counts. Returns where that is left.
pub async fn move_to(
    database: &Database,
    directory: &Path,
    node: &NodeId,
    mut progress: impl FnMut(&str, u64),
) -> Result<PathBuf> {
    let file = sqlite::file(directory);
    ensure!(Serial::read(directory).await?.is_none(), "the catalog is in PostgreSQL already");
    ensure!(file.try_exists()?, "{} holds no catalog", directory.display());
    let (pool, sqlite::Session { connection: mut source, .. }) = sqlite::open(directory).await?;
    pool.close().await;
    let mut target = database.connect().await?.begin().await?;
    // One that no server has used is what an interrupted move has left.
    let found = database.enrol(&mut target, node).await?.unwrap_or_default();
    ensure!(found.starts == 0, "{database} holds a later state of this catalog; give an empty one");

    // In the order of their making, each comes after those that it refers to.
    let tables = "SELECT name FROM sqlite_schema WHERE type = 'table'
                  AND name NOT IN ('_sqlx_migrations', 'writers') AND name NOT LIKE 'sqlite%' ORDER BY rowid";
    let tables: Vec<String> = query_scalar(tables).fetch_all(&mut source).await?;
    query(AssertSqlSafe(format!("TRUNCATE {}", tables.join(", ")))).execute(&mut *target).await?;
    for table in &tables {
        let copied = copy(table, &mut source, &mut target, |rows| progress(table, rows)).await;
        copied.with_context(|| format!("cannot copy the table {table}"))?;
    }
    target.commit().await?;
    source.close().await?;
    Serial::write(directory, found).await?;
    let left = file.with_extension("moved");
    tokio::fs::rename(file, &left).await?;
    Ok(left)
}

async fn copy(
    table: &str,
    source: &mut AnyConnection,
    target: &mut AnyConnection,
    mut progress: impl FnMut(u64),
) -> Result<()> {
    let insert =
        format!("INSERT INTO {table} SELECT * FROM json_populate_recordset(NULL::{table}, $1::json)");
    let mut rows = query(AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch(source);
    let (mut copied, mut has_more) = (0, true);
    while has_more {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while has_more && bytes < BATCH {
            let row = rows.try_next().await?.as_ref().map(object).transpose()?;
            has_more = row.is_some();
            bytes += row.as_ref().map_or(0, String::len);
            batch.extend(row);
        }
        let insert = query(AssertSqlSafe(insert.as_str())).bind(format!("[{}]", batch.join(",")));
        copied += insert.execute(&mut *target).await?.rows_affected();
        progress(copied);
    }
    Ok(())
}

/// Every column is an integer or text.
fn object(row: &AnyRow) -> Result<String> {
    let mut fields = Map::new();
    for column in row.columns() {
        let number = row.try_get::<Option<i64>, _>(column.ordinal()).map(Value::from);
        let value = number.or_else(|_| row.try_get::<String, _>(column.ordinal()).map(Value::from))?;
        fields.insert(column.name().into(), value);
    }
    Ok(Value::from(fields).to_string())
}
