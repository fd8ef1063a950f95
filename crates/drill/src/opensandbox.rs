//! A provider with OpenSandbox's API.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::fixture::random;
use crate::http::{POLL, TIMEOUT_SECONDS, checked, delete, insist, send};
use crate::provider::{End, Provider, Ran, Script};

const EXECD_PORT: u16 = 44772;

#[derive(Debug)]
pub struct OpenSandbox {
    pub http: Client,
    /// Without `/v1`.
    pub url: String,
    pub key: String,
    pub image: String,
    /// Beside the label by which the drill finds its own.
    pub metadata: HashMap<String, String>,
    /// Expiry removes a sandbox even while it is paused, so it is put off by this.
    pub idle: Duration,
    /// On a Hibernal the drill uses what this API lacks: a pause that drops memory, and a removal for good.
    pub is_hibernal: bool,
    pub state: State,
}

#[derive(Debug)]
pub struct State {
    label: String,
    endpoints: Mutex<HashMap<String, Endpoint>>,
}

impl Default for State {
    fn default() -> Self {
        Self { label: random(), endpoints: Mutex::default() }
    }
}

#[derive(Debug, Clone, Deserialize)]
struct Endpoint {
    endpoint: String,
    headers: Option<HashMap<String, String>>,
}

impl OpenSandbox {
    fn endpoints(&self) -> MutexGuard<'_, HashMap<String, Endpoint>> {
        self.state.endpoints.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn api(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url)).header("OPEN-SANDBOX-API-KEY", &self.key)
    }

    async fn fetch<T: serde::de::DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        checked(insist(request).await?)
            .await?
            .json()
            .await
            .context("the answer is not that of OpenSandbox's API")
    }

    async fn reach(&self, id: &str, state: &str) -> Result<()> {
        loop {
            let found: Value = self.fetch(self.api(Method::GET, &format!("/v1/sandboxes/{id}"))).await?;
            match found["status"]["state"].as_str() {
                Some(now) if now == state => return Ok(()),
                Some(end @ ("Terminated" | "Failed")) => bail!("the sandbox is {end}"),
                _ => tokio::time::sleep(POLL).await,
            }
        }
    }

    /// The first call after a create or a resume waits for the daemon, as the SDKs do.
    async fn execd(&self, id: &str, path: &str) -> Result<RequestBuilder> {
        let scheme = self.url.split_once(':').unwrap_or_default().0;
        let request = |Endpoint { endpoint, headers }: &Endpoint, method, path: &str| {
            let request = self.http.request(method, format!("{scheme}://{endpoint}{path}"));
            headers.iter().flatten().fold(request, |request, (name, value)| request.header(name, value))
        };
        if let Some(known) = self.endpoints().get(id) {
            return Ok(request(known, Method::POST, path));
        }
        let found =
            self.fetch(self.api(Method::GET, &format!("/v1/sandboxes/{id}/endpoints/{EXECD_PORT}"))).await?;
        while !send(request(&found, Method::GET, "/ping"))
            .await
            .is_ok_and(|it| !it.status().is_server_error())
        {
            tokio::time::sleep(POLL).await;
        }
        Ok(request(self.endpoints().entry(id.into()).or_insert(found), Method::POST, path))
    }
}

/// True once the stream has said how the command ended.
fn absorb(event: &Value, ran: &mut Ran) -> Result<bool> {
    let line = event["text"].as_str().unwrap_or_default().trim_end_matches('\n').bytes().chain([b'\n']);
    match event["type"].as_str() {
        Some("stdout") => ran.stdout.extend(line),
        Some("stderr") => ran.stderr.extend(line),
        Some("execution_complete") => ran.end = End::Code(0),
        Some("error") => {
            let value = event["error"]["evalue"].as_str().unwrap_or_default();
            ran.end = End::Code(value.parse().ok().with_context(|| format!("{value:.300}"))?);
        }
        _ => {}
    }
    Ok(ran.end != End::HungUp)
}

impl Provider for OpenSandbox {
    async fn create(&self) -> Result<String> {
        let mut body = json!({
            "image": { "uri": self.image }, "timeout": u64::from(TIMEOUT_SECONDS) + self.idle.as_secs(),
            "entrypoint": ["tail", "-f", "/dev/null"], "resourceLimits": { "cpu": "1", "memory": "1Gi" },
            "metadata": self.metadata,
        });
        body["metadata"]["drill"] = self.state.label.clone().into();
        let made: Value = self.fetch(self.api(Method::POST, "/v1/sandboxes").json(&body)).await?;
        made["id"].as_str().map(Into::into).context("the answer has no id")
    }

    async fn run(&self, id: &str, script: &Script) -> Result<Ran> {
        let envs: HashMap<_, _> = script.key.iter().map(|key| ("HIBERNAL_OP", key)).collect();
        let answer =
            send(self.execd(id, "/command").await?.json(&json!({ "command": script.text, "envs": envs })))
                .await?;
        if answer.status() == StatusCode::CONFLICT {
            let refusal: Value = answer.json().await?;
            ensure!(refusal["code"] == "OUTCOME_UNKNOWN", "{:.300}", refusal.to_string());
            return Ok(Ran { end: End::Unknown, ..Ran::default() });
        }
        let (mut stream, mut ran, mut pending) = (checked(answer).await?, Ran::default(), Vec::new());
        while let Some(chunk) = stream.chunk().await.ok().flatten() {
            for part in chunk.split_inclusive(|byte| *byte == b'\n') {
                pending.extend(part);
                let line = if part.ends_with(b"\n") { std::mem::take(&mut pending) } else { continue };
                // Some servers leave the prefix out.
                let event = line.strip_prefix(b"data:").unwrap_or(&line).trim_ascii();
                if event.starts_with(b"{")
                    && (absorb(&serde_json::from_slice(event)?, &mut ran)? || script.has_seen_enough(&ran))
                {
                    return Ok(ran);
                }
            }
        }
        bail!("the command's stream was cut")
    }

    async fn upload(&self, id: &str, path: &str, data: &[u8]) -> Result<()> {
        let part = |name| {
            format!(
                "--{}\r\nContent-Disposition: form-data; name=\"{name}\"; filename=\"{name}\"\r\n\r\n",
                self.state.label
            )
        };
        let head =
            format!("{}{}\r\n{}", part("metadata"), json!({ "path": path, "mode": 644 }), part("file"));
        let body = [head.as_bytes(), data, format!("\r\n--{}--\r\n", self.state.label).as_bytes()].concat();
        let request = self
            .execd(id, "/files/upload")
            .await?
            .header(CONTENT_TYPE, format!("multipart/form-data; boundary={}", self.state.label));
        checked(send(request.body(body)).await?).await.map(drop)
    }

    async fn pause(&self, id: &str, keep_memory: bool) -> Result<()> {
        let request = match self.is_hibernal && !keep_memory {
            true => self
                .api(Method::POST, &format!("/api/sandboxes/{id}/pause"))
                .json(&json!({ "to": "stopped" })),
            false => self.api(Method::POST, &format!("/v1/sandboxes/{id}/pause")),
        };
        checked(insist(request).await?).await?;
        self.reach(id, "Paused").await
    }

    async fn time_out(&self, _: &str) -> Result<()> {
        bail!("in OpenSandbox's API a timeout removes the sandbox")
    }

    async fn resume(&self, id: &str) -> Result<()> {
        self.endpoints().remove(id);
        let answer = insist(self.api(Method::POST, &format!("/v1/sandboxes/{id}/resume"))).await?;
        // This is also the answer for one that is not paused.
        match answer.status() {
            StatusCode::CONFLICT => self.reach(id, "Running").await,
            _ => checked(answer).await.map(drop),
        }
    }

    async fn remove(&self, id: &str) -> Result<()> {
        self.endpoints().remove(id);
        let path = if self.is_hibernal {
            format!("/api/sandboxes/{id}?purge=true")
        } else {
            format!("/v1/sandboxes/{id}")
        };
        delete(self.api(Method::DELETE, &path)).await
    }

    async fn strays(&self) -> Result<Vec<String>> {
        let filter = [("metadata", format!("drill={}", self.state.label)), ("pageSize", "200".into())];
        let found: Value = self.fetch(self.api(Method::GET, "/v1/sandboxes").query(&filter)).await?;
        // A provider that ignores the filter must not cost anybody else's sandbox.
        let own = found["items"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|it| it["metadata"]["drill"] == self.state.label.as_str());
        Ok(own.filter_map(|sandbox| sandbox["id"].as_str().map(Into::into)).collect())
    }
}
