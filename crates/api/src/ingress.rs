//! Who may reach a sandbox's port. No credential of Hibernal's goes further than here.

use axum::extract::Request;
use axum::http::header::{ACCEPT, CACHE_CONTROL, COOKIE, HOST, ORIGIN, SET_COOKIE};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use hibernal_engine::{ErrorKind, Right, Sandbox, Token};

use crate::access::{API_KEY_HEADERS, Pass, key_holder};
use crate::extract::header;
use crate::refusal::{Refusal, Result};
use crate::route::{OwnOrigin, Peer, Target};
use crate::{App, e2b, proxy};

/// In a query, and as a cookie.
const LINK_NAME: &str = "hibernal_token";
pub(crate) const LINK_HEADER: &str = "hibernal-port-token";
pub(crate) const PREFIX_HEADER: &str = "x-forwarded-prefix";

/// `refusal` is for a request that may not reach the port.
pub(crate) async fn forward(
    app: &App,
    sandbox: Sandbox,
    port: u16,
    mut request: Request,
    refusal: impl FnOnce() -> Refusal,
) -> Result<Response> {
    let (in_query, in_cookies) = (take_from_query(&mut request), take_from_cookies(request.headers_mut()));
    let (headers, has_own_origin) = (request.headers(), request.extensions().get::<OwnOrigin>().is_some());
    let by_link = |token: &str| sandbox.opened_with_link(port, token);
    let is_page = header(headers, ACCEPT).is_some_and(|kinds| kinds.contains("text/html"));
    // A page served by path gets no cookie, and would read the token in its address.
    let in_query = in_query.filter(|_| has_own_origin || !is_page);
    if let Some(token) = in_query.as_deref().filter(|token| is_page && by_link(token).is_some())
        && request.method() == Method::GET
    {
        return Ok(remember(token, &request));
    }
    let by_cookie =
        in_cookies.iter().filter(|_| has_own_origin && is_from_itself(headers)).map(String::as_str);
    let by_key =
        || sandbox.opened_by(&key_holder(headers, app).ok()?).filter(|it| it.require(Right::Use).is_ok());
    let opened = (sandbox.is_public(port).then(|| sandbox.clone()))
        .or_else(|| e2b::opened_with(&sandbox, Token::Traffic, headers))
        .or_else(by_key)
        .or_else(|| {
            in_query
                .as_deref()
                .into_iter()
                .chain(header(headers, LINK_HEADER))
                .chain(by_cookie)
                .find_map(by_link)
        })
        .ok_or_else(refusal)?;
    Pass::grant(request.extensions(), opened.lapse());
    withhold_credentials(app, request.headers_mut());
    proxy::forward(&opened, port, request).await
}

/// With a key, the sandbox can also be given by name.
pub(crate) async fn forward_by_path(
    app: &App,
    Target { sandbox, port }: Target,
    request: Request,
) -> Result<Response> {
    let (sandbox, refusal) = match key_holder(request.headers(), app) {
        Ok(caller) => (app.engine.sandbox(&caller, &sandbox).await?, private_port()),
        Err(refusal) => match app.engine.sandbox_of_any_team(&sandbox).await {
            Err(error) if error.kind == ErrorKind::NoSandbox => return Err(refusal),
            found => (found?, refusal),
        },
    };
    forward(app, sandbox, port, request, || refusal).await
}

/// Takes `/API/sandboxes/ID/proxy/PORT` off the path as it was sent, so that the sandbox's server sees the same escapes.
pub(crate) fn strip_prefix(request: &mut Request) -> Result<()> {
    let path = request.uri().path();
    let (prefix, rest) = path.match_indices('/').nth(5).map_or((path, "/"), |(at, _)| path.split_at(at));
    let rest = request.uri().query().map_or(rest.into(), |query| format!("{rest}?{query}"));
    let malformed = || Refusal::invalid("the path is malformed");
    let (prefix, rest) = (prefix.parse().map_err(|_| malformed())?, rest.parse().map_err(|_| malformed())?);
    request.headers_mut().insert(PREFIX_HEADER, prefix);
    *request.uri_mut() = rest;
    Ok(())
}

pub(crate) fn url(app: &App, sandbox: &Sandbox, port: u16) -> String {
    let scheme = if app.config.is_secure { "https" } else { "http" };
    format!("{scheme}://{port}-{}.{}", sandbox.id(), app.config.domain)
}

pub(crate) fn link_url(app: &App, sandbox: &Sandbox, port: u16, token: &str) -> String {
    format!("{}/?{LINK_NAME}={token}", url(app, sandbox, port))
}

pub(crate) fn private_port() -> Refusal {
    let advice = format!(
        "send the sandbox's {}, use a link that has not expired, or publish it",
        e2b::TRAFFIC_TOKEN_HEADER
    );
    Refusal::new(StatusCode::FORBIDDEN, format!("the port is private; {advice}"))
}

/// Other sandboxes are on the same site, so a browser sends the cookie with their requests too.
fn is_from_itself(headers: &HeaderMap) -> bool {
    let is_navigation = header(headers, "sec-fetch-dest") == Some("document");
    header(headers, ORIGIN)
        .is_none_or(|origin| origin.split_once("://").map(|(_, host)| host) == header(headers, HOST))
        && (is_navigation || header(headers, "sec-fetch-site") != Some("same-site"))
}

/// Moves a link's token from a browser's address bar, where the page could read it, into a cookie.
fn remember(token: &str, request: &Request) -> Response {
    let is_secure = request.extensions().get::<Peer>().is_some_and(|peer| peer.is_secure);
    let cookie = format!(
        "{LINK_NAME}={token}; Path=/; HttpOnly; SameSite=Lax{}",
        if is_secure { "; Secure" } else { "" }
    );
    // With two slashes it would name another host.
    let place =
        request.uri().path_and_query().map_or("", |place| place.as_str()).trim_start_matches(['/', '\\']);
    ([(SET_COOKIE, cookie), (CACHE_CONTROL, "no-store".into())], Redirect::to(&format!("/{place}")))
        .into_response()
}

/// Splits pairs into the values of ours, and the rest as they were.
fn sift<'a>(pairs: impl Iterator<Item = &'a str>) -> (Vec<String>, Vec<&'a str>) {
    let value = |pair: &'a str| pair.strip_prefix(LINK_NAME)?.strip_prefix('=');
    let (ours, rest): (Vec<_>, _) = pairs.partition(|pair| value(pair).is_some());
    (ours.into_iter().filter_map(value).map(String::from).collect(), rest)
}

fn take_from_query(request: &mut Request) -> Option<String> {
    let (mut ours, rest) = sift(request.uri().query()?.split('&'));
    let (token, mark) = (ours.pop()?, if rest.is_empty() { "" } else { "?" });
    *request.uri_mut() = format!("{}{mark}{}", request.uri().path(), rest.join("&")).parse().ok()?;
    Some(token)
}

/// It also joins them, since HTTP/2 sends each by itself.
fn take_from_cookies(headers: &mut HeaderMap) -> Vec<String> {
    let all: Vec<_> = headers
        .get_all(COOKIE)
        .iter()
        .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
        .collect();
    let (ours, rest) = sift(all.iter().flat_map(|line| line.split(';')).map(str::trim));
    if all.len() > 1 || !ours.is_empty() {
        headers.remove(COOKIE);
        headers.extend(
            HeaderValue::try_from(rest.join("; ")).ok().filter(|it| !it.is_empty()).map(|it| (COOKIE, it)),
        );
    }
    ours
}

/// An application's own credentials, in the same headers, go on.
pub(crate) fn withhold_credentials(app: &App, headers: &mut HeaderMap) {
    let is_ours = |value: &HeaderValue| {
        value.to_str().is_ok_and(|text| text.split([' ', ',']).any(|word| app.engine.is_credential(word)))
    };
    for name in API_KEY_HEADERS.into_iter().chain(["authorization", e2b::ACCESS_TOKEN_HEADER]) {
        if headers.get_all(name).iter().any(is_ours) {
            headers.remove(name);
        }
    }
    for name in [LINK_HEADER, e2b::TRAFFIC_TOKEN_HEADER, e2b::SANDBOX_HEADER, e2b::PORT_HEADER] {
        headers.remove(name);
    }
}
