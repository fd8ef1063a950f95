//! Serving the `hibernal` command inside a sandbox.

use hibernal_protocol::{Ask, Failure, FailureKind, Request};

use super::Sandbox;
use crate::guest::Guest;
use crate::{Error, ErrorKind, Result};

/// Runs until the connection ends.
pub(super) async fn answer(sandbox: Sandbox, guest: Guest) -> Result<()> {
    loop {
        let mut call = guest.begin(&Request::AwaitAsk).await?;
        let ask = call.reply().await?;
        match carry_out(&sandbox, &guest, ask).await {
            // The next connection brings it again.
            Err(error) if error.kind == ErrorKind::Interrupted => return Err(error),
            outcome => call.send(&outcome.map_err(refusal)).await?,
        }
        call.reply::<()>().await?;
    }
}

async fn carry_out(sandbox: &Sandbox, guest: &Guest, ask: Ask) -> Result<String> {
    // Through any other connection, an ask from just before a pause would wake the sandbox again.
    let sandbox = sandbox.clone().through(guest.clone());
    Ok(match ask {
        Ask::Save => format!("{}\n", sandbox.save_now().await?),
        Ask::Flush => sandbox.flush().await.map(|_| String::new())?,
        Ask::Env => format!("{}\n", serde_json::json!(sandbox.env()?)),
        Ask::PutCheckpoint { name, version, document } => {
            sandbox.put_checkpoint(&name, version, document.into()).await.map(|_| String::new())?
        }
        Ask::GetCheckpoint { name, accept } => sandbox.checkpoint(&name, &accept).await?.document,
        Ask::ListCheckpoints => {
            sandbox.checkpoints().await?.iter().map(|it| format!("{} {}\n", it.name, it.version)).collect()
        }
    })
}

fn refusal(error: Error) -> Failure {
    match error.kind {
        ErrorKind::NotFound => Failure::new(FailureKind::NotFound, error.message),
        // What is wrong with the store is the operator's to know.
        ErrorKind::Unavailable | ErrorKind::Internal => {
            Failure::new(FailureKind::Internal, "cannot save just now; try again")
        }
        _ => Failure::new(FailureKind::Invalid, error.message),
    }
}
