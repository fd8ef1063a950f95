//! Pulling from a registry. The usual crates for this cannot be told which addresses to refuse.

use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryStreamExt};
use oci_spec::distribution::Reference;
use reqwest::header::{ACCEPT, WWW_AUTHENTICATE};
use reqwest::{RequestBuilder, Response, StatusCode};
use serde::Deserialize;

use crate::manifest::{self, Documents, MAX_DOCUMENT};
use crate::{Download, Image, Layer, Web, web};

const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

#[derive(Clone)]
pub struct Login {
    /// As an image's name has it. The password goes to no other.
    pub registry: String,
    pub username: String,
    pub password: String,
}

impl std::fmt::Debug for Login {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Login").field("registry", &self.registry).finish_non_exhaustive()
    }
}

/// What the registry has asked for so far.
#[derive(Clone)]
enum Pass {
    None,
    Password,
    Token(String),
}

pub struct Repository {
    web: Web,
    reference: Reference,
    login: Option<Login>,
    pass: Mutex<Pass>,
}

impl std::fmt::Debug for Repository {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.reference.fmt(formatter)
    }
}

fn parse(reference: &str) -> Result<Reference> {
    reference.parse().map_err(|_| {
        anyhow!("{reference:.200} is no image's name; one is like registry.example.com/team/app:1.0")
    })
}

pub fn registry_of(reference: &str) -> Result<String> {
    Ok(parse(reference)?.registry().into())
}

async fn document(response: Response) -> Result<Vec<u8>> {
    let (mut bytes, mut body) = (Vec::new(), web::body(response));
    while let Some(part) = body.try_next().await.context("the registry's answer was cut")? {
        bytes.extend(part);
        ensure!(bytes.len() <= MAX_DOCUMENT, "the registry's answer is too large");
    }
    Ok(bytes)
}

impl Repository {
    pub fn new(web: &Web, reference: &str, logins: &[Login]) -> Result<Self> {
        let reference = parse(reference)?;
        let login = logins
            .iter()
            .find(|login| [reference.registry(), reference.resolve_registry()].contains(&&*login.registry));
        Ok(Self { web: web.clone(), login: login.cloned(), reference, pass: Mutex::new(Pass::None) })
    }

    pub async fn image(&self) -> Result<Image> {
        let name = self.reference.digest().or(self.reference.tag()).unwrap_or("latest");
        let mut first = self.fetch(name, true).await?;
        if let Some(digest) = self.reference.digest() {
            first = manifest::verified(first, digest)?;
        }
        manifest::resolve(first, self).await
    }

    /// Whoever reads it checks its digest.
    pub async fn layer(&self, layer: &Layer) -> Result<Download> {
        Ok(web::body(self.get(&format!("blobs/{}", layer.digest.as_deref().unwrap_or_default())).await?))
    }

    fn with_password(&self, request: RequestBuilder) -> RequestBuilder {
        self.login
            .iter()
            .fold(request, |request, login| request.basic_auth(&login.username, Some(&login.password)))
    }

    async fn get(&self, path: &str) -> Result<Response> {
        let host = self.reference.resolve_registry();
        let scheme = if self.web.private.lists(&format!("http://{host}")) { "http" } else { "https" };
        let url = format!("{scheme}://{host}/v2/{}/{path}", self.reference.repository());
        let send = |pass: Pass| {
            self.web.get(&url, move |request| match (request.header(ACCEPT, MANIFESTS), &pass) {
                (request, Pass::None) => request,
                (request, Pass::Password) => self.with_password(request),
                (request, Pass::Token(token)) => request.bearer_auth(token),
            })
        };
        let known = self.pass.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let mut response = send(known).await?;
        // A host to which the registry has only pointed gets no password by asking for one.
        if response.status() == StatusCode::UNAUTHORIZED
            && response.url().origin() == url::Url::parse(&url)?.origin()
        {
            let pass = self.answer(&response).await?;
            *self.pass.lock().unwrap_or_else(PoisonError::into_inner) = pass.clone();
            response = send(pass).await?;
        }
        self.require_success(response)
    }

    fn require_success(&self, response: Response) -> Result<Response> {
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN if self.login.is_some() => {
                bail!("the registry refuses the credentials, or has no such image")
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                bail!("the registry wants credentials, or has no such image")
            }
            StatusCode::NOT_FOUND => bail!("the registry has no such image, or lacks a part of it"),
            status => bail!("the registry answers {status}"),
        }
    }

    async fn answer(&self, refused: &Response) -> Result<Pass> {
        #[derive(Deserialize)]
        struct Granted {
            token: Option<String>,
            access_token: Option<String>,
        }
        let header =
            refused.headers().get(WWW_AUTHENTICATE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let challenges = http_auth::parse_challenges(header).unwrap_or_default();
        let Some(bearer) =
            challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Ok(Pass::Password);
        };
        let parameter = |name: &str| {
            Some(bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?.1.to_unescaped())
        };
        let realm = parameter("realm").context("the registry names no place to get a token")?;
        ensure!(
            realm.starts_with("https://") || self.web.private.lists(&realm),
            "the registry's tokens come without TLS"
        );
        let query = [
            ("service", parameter("service")),
            ("scope", Some(format!("repository:{}:pull", self.reference.repository()))),
        ];
        let response = self.web.get(&realm, |request| self.with_password(request.query(&query))).await?;
        let granted: Granted = manifest::json(&document(self.require_success(response)?).await?, "token")?;
        granted.token.or(granted.access_token).map(Pass::Token).context("the registry gives no token")
    }
}

impl Documents for Repository {
    fn fetch<'a>(&'a self, digest: &'a str, is_manifest: bool) -> BoxFuture<'a, Result<Vec<u8>>> {
        let path = format!("{}/{digest}", if is_manifest { "manifests" } else { "blobs" });
        async move { document(self.get(&path).await?).await }.boxed()
    }
}
