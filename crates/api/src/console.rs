//! The web console: files that are part of the program, and that call the native API as any client does.
//!
//! The page keeps its key to itself and sets no cookie, so a request from another site carries no credential. These
//! are the only replies on the server's origin that may act as that origin.

use axum::extract::Request;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderName, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};

/// With trusted types and no policy for them, the browser refuses to make markup or a script's address of any string.
const POLICY: &str = "default-src 'none'; style-src 'self'; img-src 'self'; connect-src 'self'; script-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../console/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "icon.svg",
    "style.css",
    "api.js",
    "commands.js",
    "cost.js",
    "dom.js",
    "files.js",
    "format.js",
    "history.js",
    "list.js",
    "main.js",
    "plot.js",
    "sandbox.js",
    "sign-in.js",
    "summary.js",
    "widgets.js",
];

/// `None` for a request that is not the console's. No answer has a CORS header, so no other page can put its own reply
/// in the browser's cache under one of these names by adding E2B's routing headers.
pub(crate) fn answer(request: &Request) -> Option<Response> {
    let name = match request.uri().path().strip_prefix("/console")? {
        "" => "index.html",
        "/" => return Some(Redirect::permanent("/console").into_response()),
        rest => rest.strip_prefix('/')?,
    };
    let Some((_, text)) = FILES.iter().find(|(known, _)| *known == name) else {
        return Some(StatusCode::NOT_FOUND.into_response());
    };
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        return Some(StatusCode::METHOD_NOT_ALLOWED.into_response());
    }
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (CACHE_CONTROL, "no-cache"),
        (REFERRER_POLICY, "no-referrer"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    ];
    Some((headers, *text).into_response())
}
