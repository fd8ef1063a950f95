//! A provider with E2B's API.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::{Client, Method, RequestBuilder, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::fixture::random;
use crate::http::{POLL, TIMEOUT_SECONDS, checked, delete, insist, send};
use crate::provider::{End, Provider, Ran, Script};

const ENVD_PORT: u16 = 49983;
const HEADER: usize = 5;

#[derive(Debug)]
pub struct E2b {
    pub http: Client,
    pub api_url: String,
    /// By default, the host name that E2B's SDKs would derive.
    pub sandbox_url: Option<String>,
    /// For that, where the provider names none.
    pub domain: String,
    pub key: String,
    pub template: String,
    /// Beside the label by which the drill finds its own.
    pub metadata: HashMap<String, String>,
    /// A Hibernal keeps a removed sandbox for a day, unless it is purged.
    pub purges: bool,
    pub state: State,
}

#[derive(Debug)]
pub struct State {
    label: String,
    handles: Mutex<HashMap<String, Handle>>,
}

impl Default for State {
    fn default() -> Self {
        Self { label: random(), handles: Mutex::default() }
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Handle {
    #[serde(rename = "sandboxID")]
    id: String,
    envd_access_token: Option<String>,
    domain: Option<String>,
}

impl E2b {
    fn handles(&self) -> MutexGuard<'_, HashMap<String, Handle>> {
        self.state.handles.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn api(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.api_url)).header("X-API-Key", &self.key)
    }

    async fn post(&self, path: &str, body: Value) -> Result<Response> {
        checked(insist(self.api(Method::POST, path).json(&body)).await?).await
    }

    async fn keep(&self, answer: Response) -> Result<String> {
        let handle: Handle = answer.json().await.context("the answer is not that of E2B's API")?;
        let id = handle.id.clone();
        self.handles().insert(id.clone(), handle);
        Ok(id)
    }

    fn envd(&self, id: &str, path: &str) -> Result<RequestBuilder> {
        let handles = self.handles();
        let Handle { envd_access_token, domain, .. } =
            handles.get(id).context("the provider has changed the id")?;
        let domain = domain.as_deref().unwrap_or(&self.domain);
        let base = self.sandbox_url.clone().unwrap_or_else(|| format!("https://{ENVD_PORT}-{id}.{domain}"));
        let request =
            self.http.post(base + path).header("E2b-Sandbox-Id", id).header("E2b-Sandbox-Port", ENVD_PORT);
        Ok(envd_access_token.iter().fold(request, |request, token| request.header("X-Access-Token", token)))
    }
}

/// True once the stream has said how the command ended.
fn absorb(message: &Value, ran: &mut Ran) -> Result<bool> {
    if let Some(error) = message["error"]["message"].as_str() {
        ensure!(error.contains("outcome of operation") && error.contains("is unknown"), "{error:.300}");
        ran.end = End::Unknown;
    }
    let event = &message["event"];
    for (name, bytes) in [("stdout", &mut ran.stdout), ("stderr", &mut ran.stderr)] {
        BASE64_STANDARD.decode_vec(event["data"][name].as_str().unwrap_or_default(), bytes)?;
    }
    if event["end"].is_object() {
        ran.end = End::Code(event["end"]["exitCode"].as_i64().unwrap_or(0) as i32);
    }
    Ok(ran.end != End::HungUp)
}

impl Provider for E2b {
    async fn create(&self) -> Result<String> {
        let mut body = json!({
            "templateID": self.template, "timeout": TIMEOUT_SECONDS, "autoPause": true, "secure": true,
            "metadata": self.metadata,
        });
        body["metadata"]["drill"] = self.state.label.clone().into();
        self.keep(self.post("/sandboxes", body).await?).await
    }

    async fn run(&self, id: &str, script: &Script) -> Result<Ran> {
        let envs: HashMap<_, _> = script.key.iter().map(|key| ("HIBERNAL_OP", key)).collect();
        let start = json!({ "process": { "cmd": "/bin/sh", "args": ["-c", script.text], "envs": envs }, "stdin": false });
        let start = start.to_string();
        let body = [&[0], &(start.len() as u32).to_be_bytes()[..], start.as_bytes()].concat();
        let request =
            self.envd(id, "/process.Process/Start")?.header("Content-Type", "application/connect+json");
        let mut stream =
            checked(send(request.header("Connect-Protocol-Version", 1).body(body)).await?).await?;
        let (mut ran, mut pending) = (Ran::default(), Vec::new());
        while let Some(chunk) = stream.chunk().await.ok().flatten() {
            pending.extend(chunk);
            while let Some([_, length @ ..]) = pending.first_chunk::<HEADER>()
                && let Some(message) = pending.get(HEADER..HEADER + u32::from_be_bytes(*length) as usize)
            {
                let (length, message) = (message.len(), serde_json::from_slice(message)?);
                if absorb(&message, &mut ran)? || script.has_seen_enough(&ran) {
                    return Ok(ran);
                }
                pending.drain(..HEADER + length);
            }
        }
        bail!("the command's stream was cut")
    }

    async fn upload(&self, id: &str, path: &str, data: &[u8]) -> Result<()> {
        let request = self
            .envd(id, "/files")?
            .query(&[("path", path)])
            .header("Content-Type", "application/octet-stream");
        checked(send(request.body(data.to_vec())).await?).await.map(drop)
    }

    async fn pause(&self, id: &str, keep_memory: bool) -> Result<()> {
        self.post(&format!("/sandboxes/{id}/pause"), json!({ "memory": keep_memory })).await.map(drop)
    }

    async fn time_out(&self, id: &str) -> Result<()> {
        self.post(&format!("/sandboxes/{id}/timeout"), json!({ "timeout": 1 })).await?;
        loop {
            tokio::time::sleep(POLL).await;
            let found = checked(send(self.api(Method::GET, &format!("/sandboxes/{id}"))).await?).await?;
            if found.json::<Value>().await?["state"] == "paused" {
                return Ok(());
            }
        }
    }

    async fn resume(&self, id: &str) -> Result<()> {
        let answer =
            self.post(&format!("/sandboxes/{id}/connect"), json!({ "timeout": TIMEOUT_SECONDS })).await?;
        self.keep(answer).await.map(drop)
    }

    async fn remove(&self, id: &str) -> Result<()> {
        let path =
            if self.purges { format!("/api/sandboxes/{id}?purge=true") } else { format!("/sandboxes/{id}") };
        self.handles().remove(id);
        delete(self.api(Method::DELETE, &path)).await
    }

    async fn strays(&self) -> Result<Vec<String>> {
        let request = self
            .api(Method::GET, "/v2/sandboxes")
            .query(&[("metadata", format!("drill={}", self.state.label))]);
        let found: Vec<Value> = checked(send(request).await?).await?.json().await?;
        // A provider that ignores the filter must not cost anybody else's sandbox.
        let own = found.iter().filter(|sandbox| sandbox["metadata"]["drill"] == self.state.label.as_str());
        Ok(own.filter_map(|sandbox| sandbox["sandboxID"].as_str().map(Into::into)).collect())
    }
}
