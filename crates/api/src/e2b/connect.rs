//! The Connect protocol with its JSON codec, which is all that E2B's clients speak.
//!
//! A stream is a run of `| flags: u8 | length: u32, big-endian | JSON |`, whose last frame has flag 2.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::{Buf, BufMut, Bytes};
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use hibernal_engine::ErrorKind;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec, LengthDelimitedCodecError};
use tokio_util::io::StreamReader;

use crate::body::{kept_alive, streamed};
use crate::extract::{MAX_MESSAGE, header, parse_json, too_large};
use crate::refusal::{Refusal, Result};

const STREAM_TYPE: &str = "application/connect+json";
const HEADER: usize = 5;
const END_OF_STREAM: u8 = 2;
const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);

pub(super) fn is_stream(headers: &HeaderMap) -> bool {
    header(headers, CONTENT_TYPE).is_some_and(|kind| kind.starts_with("application/connect+"))
}

#[derive(Serialize)]
pub(super) struct Error {
    code: &'static str,
    message: String,
    #[serde(skip)]
    status: StatusCode,
}

impl Error {
    /// A sandbox that is gone has no error of this protocol: clients expect a proxy's 502, or a cut stream.
    pub(super) fn of(refusal: &Refusal) -> Option<Self> {
        let (code, status) = match (refusal.kind, refusal.status) {
            (Some(ErrorKind::NoSandbox | ErrorKind::Asleep | ErrorKind::Interrupted), _) => return None,
            (Some(ErrorKind::UnknownUser), _) | (_, StatusCode::UNAUTHORIZED) => {
                ("unauthenticated", StatusCode::UNAUTHORIZED)
            }
            (Some(ErrorKind::AlreadyExists), _) => ("already_exists", StatusCode::CONFLICT),
            (Some(ErrorKind::OutcomeUnknown | ErrorKind::Conflict), _) => {
                ("failed_precondition", StatusCode::BAD_REQUEST)
            }
            (_, StatusCode::TOO_MANY_REQUESTS) => ("resource_exhausted", StatusCode::TOO_MANY_REQUESTS),
            (_, StatusCode::FORBIDDEN) => ("permission_denied", StatusCode::FORBIDDEN),
            (_, StatusCode::NOT_FOUND) => ("not_found", StatusCode::NOT_FOUND),
            (_, StatusCode::SERVICE_UNAVAILABLE) => ("unavailable", StatusCode::SERVICE_UNAVAILABLE),
            (_, StatusCode::GATEWAY_TIMEOUT) => ("deadline_exceeded", StatusCode::GATEWAY_TIMEOUT),
            (_, status) if status.is_client_error() => ("invalid_argument", StatusCode::BAD_REQUEST),
            _ => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
        };
        Some(Self { code, message: refusal.message.clone(), status })
    }

    fn frame(self) -> Bytes {
        frame(END_OF_STREAM, &json!({ "error": self }))
    }

    pub(super) fn respond(self, is_stream: bool) -> Response {
        match is_stream {
            true => ([(CONTENT_TYPE, STREAM_TYPE)], self.frame()).into_response(),
            false => (self.status, Json(self)).into_response(),
        }
    }
}

pub(super) fn deadline_exceeded() -> Refusal {
    Refusal::new(StatusCode::GATEWAY_TIMEOUT, "the call's timeout ran out")
}

fn frame(flags: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    let mut frame = Vec::with_capacity(HEADER + text.len());
    frame.put_u8(flags);
    frame.put_u32(text.len() as u32);
    frame.put_slice(text.as_bytes());
    frame.into()
}

/// The messages of a request, as they arrive.
pub(super) fn messages<T: DeserializeOwned>(body: Body) -> BoxStream<'static, Result<T>> {
    let codec = LengthDelimitedCodec::builder()
        .length_field_offset(1)
        .length_adjustment(HEADER as isize)
        .num_skip(0)
        .max_frame_length(MAX_MESSAGE)
        .new_codec();
    let frames =
        FramedRead::new(StreamReader::new(body.into_data_stream().map_err(std::io::Error::other)), codec);
    let parse = |frame: std::io::Result<bytes::BytesMut>| match frame {
        Ok(mut frame) if frame[0] == 0 => {
            frame.advance(HEADER);
            parse_json(&frame)
        }
        Ok(_) => Err(Refusal::invalid("compressed messages are not supported")),
        Err(error) if error.get_ref().is_some_and(|cause| cause.is::<LengthDelimitedCodecError>()) => {
            Err(too_large())
        }
        Err(error) => Err(Refusal::invalid(format!("the request was cut short: {error}"))),
    };
    frames.map(parse).boxed()
}

/// The one message that opens a stream from the server.
pub(super) struct Opening<T>(pub(super) T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Opening<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let first = messages(request.into_body()).try_next().await?;
        first.map(Self).ok_or_else(|| Refusal::invalid("the request holds no message"))
    }
}

/// What a request's headers ask of the stream that answers it.
pub(super) struct Pace {
    pub(super) timeout: Option<Duration>,
    keepalive: Duration,
}

impl<S: Sync> FromRequestParts<S> for Pace {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let number = |name: &str| {
            let parsed = header(&parts.headers, name).map(str::parse::<u64>).transpose();
            // The protocol allows ten digits.
            let fit = parsed.ok().filter(|number| *number < Some(10_000_000_000));
            let number =
                fit.ok_or_else(|| Refusal::invalid(format!("{name} must be a number of up to 10 digits")))?;
            Result::Ok(number.filter(|number| *number > 0))
        };
        Ok(Self {
            timeout: number("connect-timeout-ms")?.map(Duration::from_millis),
            keepalive: number("keepalive-ping-interval")?.map_or(DEFAULT_KEEPALIVE, Duration::from_secs),
        })
    }
}

impl Pace {
    pub(super) fn respond(
        self,
        messages: impl Stream<Item = Result<Value>> + Send + 'static,
        keepalive: fn() -> Result<Value>,
    ) -> Response {
        let deadline = self.timeout.map(|timeout| Instant::now() + timeout);
        let messages = kept_alive(messages, self.keepalive, keepalive).boxed();
        let frames = stream::unfold(Some(messages), move |messages| async move {
            let mut messages = messages?;
            let next = match deadline {
                Some(at) if at <= Instant::now() => None,
                Some(at) => tokio::time::timeout_at(at, messages.next()).await.ok(),
                None => Some(messages.next().await),
            };
            Some(match next.unwrap_or_else(|| Some(Err(deadline_exceeded()))) {
                Some(Ok(message)) => (Ok(frame(0, &message)), Some(messages)),
                Some(Err(refusal)) => {
                    let cut = hibernal_engine::Error::new(ErrorKind::Interrupted, &refusal.message);
                    (Error::of(&refusal).map(Error::frame).ok_or(cut), None)
                }
                None => (Ok(frame(END_OF_STREAM, &json!({}))), None),
            })
        });
        ([(CONTENT_TYPE, STREAM_TYPE)], streamed(frames)).into_response()
    }
}

/// The answer to a stream from the client.
pub(super) fn acknowledge() -> Response {
    let frames = [frame(0, &json!({})), frame(END_OF_STREAM, &json!({}))].concat();
    ([(CONTENT_TYPE, STREAM_TYPE)], frames).into_response()
}
