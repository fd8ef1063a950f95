//! Writing to a database that can go away at any moment.
//!
//! Every transaction begins by counting itself in the node's row of `writers`. So a process that another has replaced,
//! or whose cluster has given it up, can commit nothing, and after a lost connection the count tells whether the last transaction was committed.

use std::time::Duration;

use anyhow::anyhow;
use sqlx::any::AnyConnectOptions;
use sqlx::{AnyConnection, ConnectOptions, Connection, query, query_scalar, raw_sql};
use tokio::time::{Instant, timeout};

use super::{PATIENCE, Serial};
use crate::model::NodeId;
use crate::writer::{Applied, Survives};
use crate::{Change, Error, Result, writer};

/// For one change, or a commit.
const STEP: Duration = Duration::from_secs(30);
/// A session whose client has lost it must let go of its row. A commit is never acknowledged before it is durable.
const SETTINGS: &str = "SET idle_in_transaction_session_timeout = '10s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

pub(crate) struct Session {
    options: AnyConnectOptions,
    node: NodeId,
    serial: Serial,
    /// Or why there is none.
    connection: std::result::Result<AnyConnection, String>,
    answered_at: Instant,
    is_in_doubt: bool,
}

async fn within<T, E: Into<Error>>(
    patience: Duration,
    work: impl Future<Output = std::result::Result<T, E>>,
) -> Result<T> {
    let silent = |_| Error::Away("it does not answer".into());
    timeout(patience, work).await.map_err(silent)?.map_err(Into::into)
}

pub(super) async fn connect(options: &AnyConnectOptions) -> sqlx::Result<AnyConnection> {
    let connect = async {
        let mut connection = options.connect().await?;
        raw_sql(SETTINGS).execute(&mut connection).await.map(|_| connection)
    };
    timeout(PATIENCE, connect).await.map_err(std::io::Error::from)?
}

fn replaced() -> Error {
    Error::Other(anyhow!("another server has taken it over, or it has lost changes; restart this server"))
}

impl Session {
    pub(super) fn new(options: AnyConnectOptions, node: NodeId, serial: Serial) -> Self {
        let connection = Err("it has not answered yet".into());
        Self { options, node, serial, connection, answered_at: Instant::now(), is_in_doubt: false }
    }

    fn connection(&mut self) -> Result<&mut AnyConnection> {
        self.connection.as_mut().map_err(|cause| Error::Away(cause.clone()))
    }

    async fn execute(&mut self, sql: &'static str) -> Result<()> {
        within(STEP, raw_sql(sql).execute(self.connection()?)).await.map(drop)
    }

    async fn stage(&mut self, changes: &[&Change]) -> Result<()> {
        self.execute("BEGIN").await?;
        let count = query(
            "UPDATE writers SET commits = commits + 1 WHERE node = $1 AND starts = $2 AND commits = $3 AND is_fenced = 0",
        );
        let count = count
            .bind(self.node.to_string())
            .bind(self.serial.counts.starts)
            .bind(self.serial.counts.commits);
        if within(STEP, count.execute(self.connection()?)).await?.rows_affected() == 0 {
            self.connection = Err(replaced().to_string());
            return Err(replaced());
        }
        for change in changes {
            within(STEP, change.apply(self.connection()?)).await?;
        }
        Ok(())
    }

    /// Whether the transaction that was in doubt has been committed. The lock waits for it to end.
    async fn reconnect(&mut self) -> Result<bool> {
        let mut connection = connect(&self.options).await?;
        let count = query_scalar(
            "SELECT commits FROM writers WHERE node = $1 AND starts = $2 AND is_fenced = 0 FOR UPDATE",
        );
        let count =
            count.bind(self.node.as_str()).bind(self.serial.counts.starts).fetch_optional(&mut connection);
        let was_committed =
            match within(STEP, count).await?.map(|count: i64| count - self.serial.counts.commits) {
                Some(0) => false,
                Some(1) if self.is_in_doubt => true,
                _ => return Err(replaced()),
            };
        if was_committed {
            self.serial.note_commit().await;
        }
        (self.connection, self.is_in_doubt) = (Ok(connection), false);
        Ok(was_committed)
    }
}

impl writer::Session for Session {
    const PULSE: Duration = Duration::from_millis(500);

    async fn apply(&mut self, changes: &[&Change], _: Survives) -> Result<Applied> {
        self.connection()?;
        if changes.is_empty() {
            return Ok(Applied::Yes);
        }
        if let Err(error) = self.stage(changes).await {
            if let Error::Away(cause) = &error {
                self.connection = Err(cause.clone());
            } else if let Err(lost) = self.execute("ROLLBACK").await {
                self.connection = Err(lost.to_string());
            }
            return Err(error);
        }
        if self.execute("COMMIT").await.is_err() {
            (self.connection, self.is_in_doubt) = (Err("it has not answered a commit".into()), true);
            return Ok(Applied::Perhaps);
        }
        self.answered_at = Instant::now();
        self.serial.note_commit().await;
        Ok(Applied::Yes)
    }

    async fn tend(&mut self) -> Result<bool> {
        let Ok(connection) = &mut self.connection else { return self.reconnect().await };
        if self.answered_at.elapsed() < Self::PULSE {
            return Ok(false);
        }
        if within(PATIENCE, connection.ping()).await.is_err() {
            self.connection = Err("the connection was lost".into());
            return self.reconnect().await;
        }
        self.answered_at = Instant::now();
        Ok(false)
    }
}
