//! The credentials that open one sandbox. Each ends with the key that obtained it, and at a rotation.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::Sandbox;
use super::turn::Turn;
use crate::admission::{check_span, from_now};
use crate::model::{self, Event, EventKind, Reason, StateKind};
use crate::{Caller, Engine, Error, ErrorKind, Lapse, Result, Right, store};

#[derive(Debug, Clone, Copy)]
pub enum Token {
    /// Commands and files.
    Access,
    /// Private ports.
    Traffic,
    /// Its egress rules and its vault.
    Egress,
}

impl Token {
    fn purpose(self, record: &model::Sandbox) -> String {
        let name = match self {
            Self::Access => "access",
            Self::Traffic => "traffic",
            Self::Egress => "egress",
        };
        format!("{name} {} {}", record.id, record.token_rotation)
    }
}

fn link_purpose(record: &model::Sandbox, port: u16, expiry: i64) -> String {
    format!("link {} {} {port} {expiry}", record.id, record.token_rotation)
}

impl Sandbox {
    /// For a handle that a key or a token has opened.
    pub fn caller(&self) -> Result<&Caller> {
        self.caller.as_ref().ok_or_else(|| Error::new(ErrorKind::Forbidden, "this needs a key"))
    }

    pub fn require(&self, right: Right) -> Result<()> {
        self.caller()?.require_on_sandbox(right)
    }

    /// `None` if the key is not for this sandbox.
    pub fn opened_by(&self, caller: &Caller) -> Option<Self> {
        let (by, lapse) = (Some(caller.name.as_str().into()), caller.lapse());
        caller.sees(&self.record()).then(|| Self { caller: Some(caller.clone()), by, lapse, ..self.clone() })
    }

    /// When the credential that opened this handle ends.
    pub fn lapse(&self) -> Lapse {
        self.lapse.clone()
    }

    /// `None` for a caller who may only look.
    pub fn token(&self, token: Token) -> Option<String> {
        self.engine.issue(self.caller.as_ref()?, &token.purpose(&self.record()))
    }

    fn opened_for(&self, presented: &str, purpose: impl FnOnce(&model::Sandbox) -> String) -> Option<Self> {
        // Taken before the record is read, so that no rotation can fall between the two.
        let rotated = self.cell.rotated.lock().clone();
        let caller = self.engine.redeem(presented, &purpose(&self.record()))?;
        let mut opened = self.opened_by(&caller)?;
        opened.lapse.causes.push(rotated);
        Some(Self { by: Some(format!("a token of {}", caller.name).into()), ..opened })
    }

    pub fn opened_with(&self, token: Token, presented: &str) -> Option<Self> {
        self.opened_for(presented, |record| token.purpose(record))
    }

    /// A token for one port, and when it ends.
    pub async fn link(&self, port: u16, lifetime: Duration) -> Result<(String, Timestamp)> {
        self.require(Right::Use).and(check_span(lifetime))?;
        let (caller, wanted) = (self.caller()?.clone(), from_now(lifetime)?);
        let until = caller.key.expires_at.map_or(wanted, |at| at.min(wanted));
        self.transition(move |turn| async move {
            turn.require_not_quarantined()?;
            let (record, expiry) = (turn.draft()?, until.as_millisecond());
            let token = turn.engine.issue(&caller, &link_purpose(&record, port, expiry)).unwrap_or_default();
            let detail = format!("port {port}, until {until:.0}");
            turn.announce(record, Event::now(EventKind::LinkCreated, Reason::Requested).about(detail))
                .await?;
            Ok((format!("{expiry}.{token}"), until))
        })
        .await
    }

    pub fn opened_with_link(&self, port: u16, presented: &str) -> Option<Self> {
        let (expiry, token) = presented.split_once('.')?;
        let until =
            Timestamp::from_millisecond(expiry.parse().ok()?).ok().filter(|at| *at > Timestamp::now())?;
        let mut opened =
            self.opened_for(token, |record| link_purpose(record, port, until.as_millisecond()))?;
        opened.lapse.at = Some(until);
        Some(opened)
    }

    /// Ends every token, signed URL and link, and the streams that they have opened. It returns when the store knows.
    pub async fn rotate_tokens(&self) -> Result<()> {
        let event = Event::now(EventKind::TokensRotated, Reason::Requested);
        self.transition(|turn| async move { turn.rotate(turn.draft()?, event).await }).await?;
        self.await_store().await
    }

    pub(super) async fn await_store(&self) -> Result<()> {
        let Some(subject) = store::of_sandbox(&self.record()) else { return Ok(()) };
        self.engine.await_store(subject).await
    }
}

impl Turn {
    pub(super) async fn rotate(&self, mut record: model::Sandbox, event: Event) -> Result<()> {
        record.token_rotation += 1;
        self.announce(record, event).await?;
        std::mem::take(&mut *self.cell.rotated.lock()).cancel();
        Ok(())
    }
}

impl Engine {
    /// For a signed URL, which shows no token. Finds the access token that `matches`, of one sandbox or of any.
    pub async fn sandbox_by_token(
        self: &Arc<Self>,
        named: Option<Sandbox>,
        matches: impl Fn(&str) -> bool,
    ) -> Result<Option<Sandbox>> {
        // Any stranger can ask for a search of all, so those get one core between them.
        let alone = if named.is_none() { Some(self.teams.searching.lock().await) } else { None };
        let callers = self.callers();
        let token_of = |record: &model::Sandbox| {
            let (purpose, own) =
                (Token::Access.purpose(record), callers.iter().filter(|caller| caller.sees(record)));
            let token = own.filter_map(|caller| self.issue(caller, &purpose)).find(|token| matches(token));
            token.map(|token| (record.id.clone(), token))
        };
        let cells = named.as_ref().map_or_else(|| self.registry.cells(), |named| vec![named.cell.clone()]);
        let mut found =
            tokio::task::block_in_place(|| cells.iter().find_map(|cell| token_of(&cell.record())));
        let others = self.cluster.iter().flat_map(|cluster| cluster.members()).map(|member| member.node);
        let others = others
            .filter(|node| *node != self.node)
            .flat_map(|node| StateKind::PRESENT.map(|it| (node.clone(), it)));
        let own = [StateKind::Hibernated, StateKind::Stopped, StateKind::Archived]
            .map(|state| (self.node.clone(), state));
        for (node, state) in own.into_iter().chain(others).collect::<Vec<_>>() {
            if found.is_none() && named.is_none() {
                let records = self.catalog.sandboxes_in(&node, state).await?;
                found = tokio::task::block_in_place(|| records.iter().find_map(token_of));
            }
        }
        let Some((id, token)) = found else { return Ok(None) };
        drop(alone);
        Ok(self.sandbox_of_any_team(id.as_str()).await?.opened_with(Token::Access, &token))
    }
}
