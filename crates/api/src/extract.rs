//! Reading the parts of a request, with errors that name the field at fault.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::header::{AUTHORIZATION, AsHeaderName};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use hibernal_engine::model::Size;
use hibernal_engine::{Cursor, Keyed};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Body as _;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::refusal::{Refusal, Result};

pub const IDEMPOTENCY_KEY: &str = "idempotency-key";
/// For anything that is parsed whole. Files, archives and stdin are streamed and have no such limit.
pub(crate) const MAX_MESSAGE: usize = 8 << 20;
pub(crate) const DEFAULT_PAGE: u32 = 100;
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// What follows `scheme` in the Authorization header.
pub(crate) fn credential<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (given, credential) = header(headers, AUTHORIZATION)?.split_once(' ')?;
    given.eq_ignore_ascii_case(scheme).then(|| credential.trim())
}

pub(crate) fn too_large() -> Refusal {
    Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a message has at most {}", Size(MAX_MESSAGE as u64)))
}

pub(crate) async fn whole(body: Body) -> Result<Bytes> {
    if body.size_hint().lower() > MAX_MESSAGE as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(MESSAGE_TIMEOUT, Limited::new(body, MAX_MESSAGE).collect()).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err(Refusal::invalid(format!("the request was cut short: {error}"))),
        Err(_) => Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "the request's body took over a minute")),
    }
}

/// No text at all counts as `{}`.
pub(crate) fn parse_json<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    parse_enclosed(text, b"{}", "object")
}

/// serde would also fill a struct from an array.
fn parse_enclosed<T: DeserializeOwned>(text: &[u8], empty: &[u8; 2], kind: &str) -> Result<T> {
    // Windows editors and shells begin a file with this mark.
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii();
    let text = if text.is_empty() { empty } else { text };
    let malformed =
        |error: &dyn std::fmt::Display| Refusal::invalid(format!("the body is malformed: {error}"));
    if !text.starts_with(&empty[..1]) {
        return Err(malformed(&format_args!("it must be a JSON {kind}, in UTF-8")));
    }
    let mut parser = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut parser).map_err(|error| malformed(&error))?;
    parser.end().map(|()| value).map_err(|error| malformed(&error))
}

/// A JSON body, whatever its Content-Type says.
pub(crate) struct Input<T>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Input<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        parse_json(&whole(request.into_body()).await?).map(Self)
    }
}

/// The same, for an array.
pub(crate) struct Items<T>(pub(crate) Vec<T>);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Items<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        parse_enclosed(&whole(request.into_body()).await?, b"[]", "array").map(Self)
    }
}

/// Fields that are not read. Those that a newer SDK adds must not break a request.
#[derive(Default, serde::Deserialize)]
#[serde(transparent)]
pub(crate) struct Others(serde_json::Map<String, Value>);

impl Others {
    /// Refuses documented fields that would otherwise be ignored, unless they ask for nothing.
    pub(crate) fn refuse(&self, names: &[&str]) -> Result<()> {
        fn is_empty(value: &Value) -> bool {
            matches!(value, Value::Null | Value::Bool(false))
                || value.as_array().is_some_and(Vec::is_empty)
                || value.as_object().is_some_and(|fields| fields.is_empty())
        }
        let asked = names.iter().find(|name| !self.0.get(**name).is_none_or(is_empty));
        asked.map_or(Ok(()), |name| Err(Refusal::unsupported(name)))
    }
}

/// A JSON body, and the key with which the request can be retried.
pub(crate) struct Retriable<T>(pub(crate) T, pub(crate) Option<Keyed>);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Retriable<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let key = request.headers().get(IDEMPOTENCY_KEY).map(|key| String::from_utf8(key.as_bytes().into()));
        let key = key.transpose().map_err(|_| Refusal::invalid("the Idempotency-Key is not UTF-8"))?;
        let text = whole(request.into_body()).await?;
        let keyed = key.map(|key| parse_json(&text).map(|request| Keyed { key, request }));
        Ok(Self(parse_json(&text)?, keyed.transpose()?))
    }
}

/// A query string, in which a key may repeat.
pub(crate) struct Query<T>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = parts.uri.query().unwrap_or_default();
        // Read leniently, a path that is not UTF-8 would name some other file.
        if percent_encoding::percent_decode_str(query).decode_utf8().is_err() {
            return Err(Refusal::invalid("the query is not UTF-8"));
        }
        serde_path_to_error::deserialize(serde_html_form::Deserializer::from_bytes(query.as_bytes()))
            .map(Self)
            .map_err(|error| Refusal::invalid(format!("the query is malformed: {error}")))
    }
}

/// Splits `a,b` and repeats of a key alike.
pub(crate) fn comma_separated(values: &[String]) -> impl Iterator<Item = &str> {
    values.iter().flat_map(|value| value.split(',')).map(str::trim).filter(|value| !value.is_empty())
}

pub(crate) fn cursor(token: Option<String>) -> Result<Option<Cursor>> {
    token.map(|token| token.parse()).transpose().map_err(Refusal::invalid)
}

/// A filter that is a query within the query.
pub(crate) fn metadata_pairs(query: &str) -> Result<Vec<(String, String)>> {
    if query.split('&').any(|pair| !pair.is_empty() && !pair.contains('=')) {
        return Err(Refusal::invalid("the metadata filter must have the form key=value&key=value"));
    }
    Ok(form_urlencoded::parse(query.as_bytes()).into_owned().collect())
}
