//! Who a request is from. A handler names the right that it needs, and without a name needs a member's.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::{FromRequestParts, RawPathParams};
use axum::http::request::Parts;
use axum::http::{Extensions, HeaderMap};
use hibernal_engine::{Caller, Lapse, Right, Sandbox};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::App;
use crate::extract::{credential, header};
use crate::refusal::{Refusal, Result};

pub(crate) const API_KEY_HEADERS: [&str; 2] = ["x-api-key", "open-sandbox-api-key"];

/// A constant parameter cannot be an enum, so these stand for [`Right`]s.
pub(crate) const LOOK: usize = 0;
pub(crate) const USE: usize = 1;
pub(crate) const MANAGE: usize = 2;
pub(crate) const ADMINISTER: usize = 3;
pub(crate) const OPERATE: usize = 4;
pub(crate) const RIGHTS: [Right; 5] =
    [Right::Look, Right::Use, Right::Manage, Right::Administer, Right::Operate];

/// Every request has one. It is filled in when the request is let in, with when its streams have to end.
#[derive(Debug, Clone, Default)]
pub(crate) struct Pass {
    granted: Arc<OnceLock<Granted>>,
    /// How many requests of the connection that were let in are under way. `None` before the first.
    under_way: watch::Sender<Option<usize>>,
}

#[derive(Debug)]
struct Granted(Lapse, watch::Sender<Option<usize>>);

impl Drop for Granted {
    fn drop(&mut self) {
        self.1.send_modify(|count| *count = count.map(|count| count - 1));
    }
}

impl Pass {
    pub(crate) fn grant(extensions: &Extensions, lapse: Lapse) {
        extensions.get().into_iter().zip([lapse]).for_each(|(pass, lapse)| Self::fill(pass, lapse));
    }

    fn fill(&self, lapse: Lapse) {
        self.under_way.send_modify(|count| *count.get_or_insert(0) += 1);
        drop(self.granted.set(Granted(lapse, self.under_way.clone())));
    }

    /// For a request that another node decides on, or has sent.
    pub(crate) fn another_granted(&self, lapse: Lapse) -> Self {
        let pass = self.another();
        pass.fill(lapse);
        pass
    }

    /// For a further request of the same connection.
    pub(crate) fn another(&self) -> Self {
        Self { granted: Arc::default(), under_way: self.under_way.clone() }
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.under_way.borrow().is_some_and(|count| count > 0)
    }

    /// Waits until the connection has had no request let in by `trial_ends`, or none under way for `idle`.
    pub(crate) async fn disused(&self, trial_ends: Instant, idle: Duration) {
        let mut changes = self.under_way.subscribe();
        loop {
            let until = match *changes.borrow_and_update() {
                None => trial_ends,
                Some(_) => Instant::now() + idle,
            };
            if timeout_at(until, changes.changed()).await.is_err() && !self.is_busy() {
                return;
            }
        }
    }

    pub(crate) fn lapse(&self) -> Option<Lapse> {
        self.granted.get().map(|granted| granted.0.clone())
    }
}

/// Every API takes a key in the header of any.
pub(crate) fn given_key(headers: &HeaderMap) -> Option<&str> {
    API_KEY_HEADERS
        .into_iter()
        .find_map(|name| header(headers, name))
        .or_else(|| credential(headers, "Bearer"))
}

pub(crate) fn key_holder(headers: &HeaderMap, app: &App) -> Result<Caller> {
    let missing =
        || Refusal::unauthorized("the API key is missing; \"hibernal env\" on the server prints it");
    let holder = app.engine.authenticate(given_key(headers).ok_or_else(missing)?);
    holder.ok_or_else(|| Refusal::unauthorized("the API key is not valid"))
}

/// Marks a request that this server tries again by itself.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Repeated;

/// Counts the request against the team's rate.
pub(crate) fn let_in(extensions: &Extensions, app: &App, caller: &Caller, lapse: Lapse) -> Result<()> {
    Pass::grant(extensions, lapse);
    if extensions.get::<Repeated>().is_some() { Ok(()) } else { Ok(app.engine.throttle(caller)?) }
}

/// The holder of any valid key, even one for a single sandbox.
pub(crate) struct AnyKey(pub(crate) Caller);

impl FromRequestParts<App> for AnyKey {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let caller = key_holder(&parts.headers, app)?;
        let_in(&parts.extensions, app, &caller, caller.lapse()).map(|()| Self(caller))
    }
}

/// The holder of a key that has the right throughout its team.
pub(crate) struct Key<const RIGHT: usize = MANAGE>(pub(crate) Caller);

impl<const RIGHT: usize> FromRequestParts<App> for Key<RIGHT> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let AnyKey(caller) = AnyKey::from_request_parts(parts, app).await?;
        Ok(caller.require(RIGHTS[RIGHT]).map(|()| Self(caller))?)
    }
}

/// The sandbox that the path's `{id}` names, on which the key has the right. It may be removed or purged.
pub(crate) struct Named<const RIGHT: usize = MANAGE>(pub(crate) Sandbox);

impl<const RIGHT: usize> FromRequestParts<App> for Named<RIGHT> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let AnyKey(caller) = AnyKey::from_request_parts(parts, app).await?;
        let parameters = RawPathParams::from_request_parts(parts, app).await;
        let parameters = parameters.map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
        let reference = parameters.iter().find(|(name, _)| *name == "id").map_or("", |(_, value)| value);
        let sandbox = app.engine.sandbox(&caller, reference).await?;
        Ok(sandbox.require(RIGHTS[RIGHT]).map(|()| Self(sandbox))?)
    }
}
