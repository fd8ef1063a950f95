//! An error on its way to a client. Handlers return it as it is, and each API gives it its own shape.

use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Response};
use hibernal_engine::{Error, ErrorKind};
use serde::Serialize;

use crate::cluster::Elsewhere;

pub(crate) type Result<T> = std::result::Result<T, Refusal>;

#[derive(Debug, Clone)]
pub(crate) struct Refusal {
    /// The status that the native API gives it.
    pub(crate) status: StatusCode,
    /// Absent where the request never reached the engine.
    pub(crate) kind: Option<ErrorKind>,
    pub(crate) message: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, kind: None, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Error::invalid(message).into()
    }

    pub(crate) fn unsupported(what: impl std::fmt::Display) -> Self {
        Self::invalid(format!("{what} is not supported by this server"))
    }

    pub(crate) fn elsewhere(&self) -> Option<Elsewhere> {
        if let Some(ErrorKind::Elsewhere(address)) = self.kind { Some(Elsewhere(address)) } else { None }
    }

    pub(crate) fn unauthorized(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }
}

impl From<Error> for Refusal {
    fn from(Error { kind, message }: Error) -> Self {
        let status = match kind {
            ErrorKind::Invalid | ErrorKind::UnknownUser => StatusCode::BAD_REQUEST,
            ErrorKind::CannotDump | ErrorKind::Damaged => StatusCode::UNPROCESSABLE_ENTITY,
            ErrorKind::NoSandbox | ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::AlreadyExists
            | ErrorKind::OutcomeUnknown
            | ErrorKind::UnknownVersion
            | ErrorKind::Conflict
            | ErrorKind::Asleep
            | ErrorKind::Interrupted => StatusCode::CONFLICT,
            ErrorKind::PortClosed => StatusCode::BAD_GATEWAY,
            ErrorKind::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            ErrorKind::Exhausted | ErrorKind::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Unavailable | ErrorKind::Building | ErrorKind::NoRoom | ErrorKind::Elsewhere(_) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            ErrorKind::Internal => {
                tracing::error!("a request failed: {message}");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        Self { status, kind: Some(kind), message }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let retry = AppendHeaders((self.kind == Some(ErrorKind::RateLimited)).then_some((RETRY_AFTER, "1")));
        let elsewhere = self.elsewhere().map(axum::Extension);
        (self.status, retry, elsewhere, axum::Extension(self)).into_response()
    }
}

/// Marks an answer that has its API's shape already.
#[derive(Clone)]
pub(crate) struct Shaped;

/// Gives an error its body, whether it is a [`Refusal`] or came from the router itself.
pub(crate) async fn shape<B: Serialize>(
    response: Response,
    content_type: &'static str,
    render: impl FnOnce(Refusal) -> (StatusCode, B),
) -> Response {
    if response.status().as_u16() < 400 || response.extensions().get::<Shaped>().is_some() {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let refusal = match head.extensions.remove::<Refusal>() {
        Some(refusal) => refusal,
        None => {
            let text = axum::body::to_bytes(body, 64 << 10).await.unwrap_or_default();
            let message = match head.status {
                StatusCode::NOT_FOUND => "there is no such route".into(),
                StatusCode::METHOD_NOT_ALLOWED => "the route does not take this method".into(),
                _ => String::from_utf8_lossy(&text),
            };
            Refusal::new(head.status, message)
        }
    };
    let (status, body) = render(refusal);
    head.status = status;
    head.headers.remove(CONTENT_LENGTH);
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    (head, axum::Json(body)).into_response()
}
