//! A file as an HTTP response, whole or a range of it.

use axum::http::header::{
    ACCEPT_RANGES, CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, RANGE,
    X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use hibernal_engine::{Files, Volume};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::body::streamed;
use crate::extract::header;
use crate::refusal::{Refusal, Result};

/// A sandbox's files are untrusted, and must never be rendered in the server's origin.
pub(crate) fn attachment(name: &str) -> [(HeaderName, String); 3] {
    [
        (CONTENT_TYPE, "application/octet-stream".into()),
        (
            CONTENT_DISPOSITION,
            format!("attachment; filename*=UTF-8''{}", utf8_percent_encode(name, NON_ALPHANUMERIC)),
        ),
        (X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
    ]
}

pub(crate) async fn from_volume(volume: &Volume, path: &str) -> Result<Response> {
    Ok((attachment(path.rsplit('/').next().unwrap_or(path)), streamed(volume.read(path).await?))
        .into_response())
}

pub(crate) async fn respond(files: &Files, path: &str, request: &HeaderMap) -> Result<Response> {
    // HTTP lets a server ignore a range that is malformed or has several parts.
    let wanted = header(request, RANGE).and_then(|range| http_range_header::parse_range_header(range).ok());
    let range = match wanted.filter(|wanted| wanted.ranges.len() == 1) {
        None => None,
        Some(wanted) => {
            let size = files.stat(path).await?.size;
            let range = wanted.validate(size).ok().and_then(|mut ranges| ranges.pop());
            let Some(range) = range.filter(|range| *range.start() < size) else {
                let message = format!("the range lies outside the file's {size} bytes");
                let refusal = Refusal::new(StatusCode::RANGE_NOT_SATISFIABLE, message);
                return Ok(([(CONTENT_RANGE, format!("bytes */{size}"))], refusal).into_response());
            };
            Some((*range.start(), range.end() - range.start() + 1, size))
        }
    };
    let (offset, length) = range.map_or((0, None), |(offset, length, _)| (offset, Some(length)));
    let (entry, data) = files.read(path, offset, length).await?;
    let (headers, ranges) = (attachment(&entry.name), [(ACCEPT_RANGES, "bytes")]);
    Ok(match range {
        // With no length, since a file may be growing, and those in /proc claim to be empty.
        None => (headers, ranges, streamed(data)).into_response(),
        Some((offset, length, size)) => {
            let part = format!("bytes {offset}-{}/{size}", offset + length - 1);
            let part = [(CONTENT_RANGE, part), (CONTENT_LENGTH, length.to_string())];
            (StatusCode::PARTIAL_CONTENT, headers, ranges, part, streamed(data)).into_response()
        }
    })
}
