//! `hibernal mcp`: passes an MCP client's calls from standard input to the server.

use anyhow::{Result, bail};
use hibernal_api::mcp::{self, Answer};
use reqwest::header::ACCEPT;
use serde_json::{Value, json};

use crate::client::{Call, Client};

/// It asks nothing of the server until a tool is called, so it starts while that is down, and outlives it.
pub(crate) async fn serve(client: &Client) -> Result<()> {
    let client = client.clone();
    mcp::serve_stdio(move |call| forward(client.clone(), call)).await
}

async fn forward(Client { http, url, key }: Client, call: mcp::Call) -> Result<Answer> {
    let params = json!({ "name": call.name, "arguments": call.arguments });
    let request = http
        .post(format!("{url}/mcp"))
        .bearer_auth(key)
        .header(ACCEPT, "application/json, text/event-stream");
    let mut reply: Value = request
        .json(&json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params }))
        .fetch()
        .await?;
    if let Some(message) = reply["error"]["message"].as_str() {
        bail!("{message}");
    }
    Ok(serde_json::from_value(reply["result"].take())?)
}
