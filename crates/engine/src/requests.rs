//! Keys that make a create, a fork or a snapshot safe to retry. A key is kept in the record of what it has made, so
//! the two are committed, saved and recovered together.

use std::sync::Arc;

use serde_json::Value;

use crate::admission::check_key;
use crate::locks::Guard;
use crate::model::{RequestKey, TeamId};
use crate::{Engine, Error, ErrorKind, Result, Sandbox};

/// A request's key, with all else that the request says.
#[derive(Debug, Clone)]
pub struct Keyed {
    pub key: String,
    pub request: Value,
}

/// Of two requests with one key, the second waits until this is dropped.
#[derive(Debug)]
pub(crate) struct Claim {
    pub(crate) request: RequestKey,
    _alone: Guard,
}

pub(crate) fn fingerprint(mut parts: Value) -> String {
    parts.sort_all_objects();
    blake3::hash(parts.to_string().as_bytes()).to_hex()[..32].into()
}

pub(crate) fn used_otherwise(key: &str, what: &str) -> Error {
    Error::new(ErrorKind::Conflict, format!("the key {key:?} was used for another {what}; use a new key"))
}

impl Claim {
    pub(crate) fn require_same(&self, earlier: &Option<RequestKey>) -> Result<()> {
        let is_same = earlier.as_ref() == Some(&self.request);
        if is_same { Ok(()) } else { Err(used_otherwise(&self.request.key, "request")) }
    }
}

impl Engine {
    /// `target` is what the request is about, which its body does not say.
    pub(crate) async fn claim_key(
        &self,
        team: &TeamId,
        keyed: Option<Keyed>,
        target: &str,
    ) -> Result<Option<Claim>> {
        let Some(Keyed { key, request }) = keyed else { return Ok(None) };
        check_key(&key)?;
        self.saver.require_complete(format_args!("the key {key:?}"))?;
        let _alone = self.shared_locks.lock(format!("request {team} {key}")).await?;
        Ok(Some(Claim {
            request: RequestKey { key, fingerprint: fingerprint([target.into(), request].into()) },
            _alone,
        }))
    }

    /// The sandboxes that earlier tries have made, each an error if it has been removed since.
    pub(crate) async fn made_before(
        self: &Arc<Self>,
        caller: &crate::Caller,
        claim: &Option<Claim>,
    ) -> Result<Vec<Result<Sandbox>>> {
        let (Some(claim), mut made) = (claim, Vec::new()) else { return Ok(Vec::new()) };
        for record in self.catalog.sandboxes_made_by(&caller.team, &claim.request.key).await? {
            claim.require_same(&record.request)?;
            let gone = |error| {
                Error::new(ErrorKind::Conflict, format!("this key has made a sandbox already, but {error}"))
            };
            made.push(self.sandbox_on_any_node(caller, record.id.as_str()).await?.present().map_err(gone));
        }
        Ok(made)
    }
}
