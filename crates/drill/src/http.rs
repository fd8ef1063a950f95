//! What the providers with an HTTP API share.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::{RequestBuilder, Response, StatusCode};

/// So that a sandbox which the drill cannot remove does not run for long.
pub(crate) const TIMEOUT_SECONDS: u32 = 3600;
pub(crate) const POLL: Duration = Duration::from_millis(100);

pub(crate) async fn send(request: RequestBuilder) -> Result<Response> {
    request
        .send()
        .await
        .map_err(|error| anyhow!("the request failed: {}", anyhow::Error::from(error).root_cause()))
}

pub(crate) async fn checked(response: Response) -> Result<Response> {
    match response.status() {
        status if status.is_success() => Ok(response),
        status => bail!("{status}: {:.300}", response.text().await.unwrap_or_default()),
    }
}

/// Tries again while the provider says that it is asked too often.
pub(crate) async fn insist(request: RequestBuilder) -> Result<Response> {
    let mut pauses = [1, 2, 4].map(Duration::from_secs).into_iter();
    loop {
        let answer = send(request.try_clone().context("the request is malformed")?).await?;
        match pauses.next().filter(|_| answer.status() == StatusCode::TOO_MANY_REQUESTS) {
            Some(pause) => tokio::time::sleep(pause).await,
            None => return Ok(answer),
        }
    }
}

/// What is gone is no error.
pub(crate) async fn delete(request: RequestBuilder) -> Result<()> {
    let answer = send(request).await?;
    if answer.status() == StatusCode::NOT_FOUND { Ok(()) } else { checked(answer).await.map(drop) }
}
