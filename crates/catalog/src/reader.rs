//! The connections that queries run on.

use std::io;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use sqlx::any::{AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo};
use sqlx::pool::PoolConnection;
use sqlx::{Any, AnyPool, Either, Execute, Executor, SqlStr};

use crate::error::holds_nul;
use crate::outage::{self, Reach};

const RETRY: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct Reader {
    pub(crate) pool: AnyPool,
    pub(crate) reach: Reach,
}

impl Reader {
    /// No connection would notice by itself that the database has fallen silent.
    async fn unless_away<T>(&self, work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
        tokio::select! {
            biased;
            cause = outage::until_away(self.reach.clone()) => Err(io::Error::other(cause).into()),
            result = work => result,
        }
    }

    async fn connection(&self) -> sqlx::Result<PoolConnection<Any>> {
        loop {
            match self.unless_away(self.pool.acquire()).await {
                // A pool tries again by itself, and so turns a database that refuses connections into a timeout.
                Err(sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut) if outage::must_wait() => {
                    tokio::time::sleep(RETRY).await;
                }
                result => return result,
            }
        }
    }

    /// For more rows than should be in memory at once.
    pub(crate) async fn each<'q>(
        &self,
        query: impl Execute<'q, Any> + 'q,
        mut visit: impl FnMut(AnyRow) -> crate::Result<()>,
    ) -> crate::Result<()> {
        let mut connection = self.connection().await?;
        let read = async {
            let mut rows = connection.fetch(query);
            while let Some(row) = rows.try_next().await? {
                if let Err(error) = visit(row) {
                    return Ok(Err(error));
                }
                tokio::task::coop::consume_budget().await;
            }
            Ok(Ok(()))
        };
        let result = self.unless_away(read).await;
        if matches!(result, Err(sqlx::Error::Io(_))) {
            drop(connection.detach());
        }
        result?
    }

    async fn rows<'q>(&self, query: impl Execute<'q, Any> + 'q) -> sqlx::Result<Vec<AnyRow>> {
        let mut connection = self.connection().await?;
        match self.unless_away(connection.fetch_all(query)).await {
            // PostgreSQL refuses to look for what it cannot hold.
            Err(error) if holds_nul(&error) => Ok(Vec::new()),
            Err(error @ sqlx::Error::Io(_)) => {
                drop(connection.detach());
                Err(error)
            }
            result => result,
        }
    }
}

impl<'c> Executor<'c> for &'c Reader {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E>(
        self,
        query: E,
    ) -> BoxStream<'e, sqlx::Result<Either<AnyQueryResult, AnyRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Any>,
    {
        let each = |rows: Vec<_>| stream::iter(rows).map(|row| Ok(Either::Right(row)));
        self.rows(query).map_ok(each).try_flatten_stream().boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<AnyRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Any>,
    {
        self.rows(query).map_ok(|rows| rows.into_iter().next()).boxed()
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        types: &'e [AnyTypeInfo],
    ) -> BoxFuture<'e, sqlx::Result<AnyStatement>>
    where
        'c: 'e,
    {
        self.pool.prepare_with(sql, types)
    }
}
