//! The catalog's formats, each as the SQL that leads to it.

use anyhow::{Result, anyhow};
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::{AnyPool, SqlSafeStr};

/// Listed here, since sqlx's macro for it compiles the drivers and SQLite a second time.
const FORMATS: [(&str, &str); 1] = [("initial", include_str!("../migrations/0001_initial.sql"))];

pub(crate) async fn run(pool: &AnyPool) -> Result<()> {
    let migrations = (1..).zip(FORMATS).map(|(version, (name, sql))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    Migrator::with_migrations(migrations.collect()).run(pool).await.map_err(|error| match error {
        MigrateError::VersionMissing(version) => {
            anyhow!("the catalog has format {version}, which needs a newer Hibernal")
        }
        error => anyhow!("cannot bring the catalog up to date: {error}"),
    })
}
