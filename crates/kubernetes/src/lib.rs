//! What Hibernal keeps in Kubernetes: a Lease for each node, and the Sandbox resource.

mod lease;
pub mod resource;

use anyhow::{Context, Result};

pub use self::lease::{Lease, Leases, Version};

/// With a pod's service account, or else with `KUBECONFIG`. Either names the namespace.
async fn client() -> Result<kube::Client> {
    let mut config =
        kube::Config::infer().await.context("cannot find Kubernetes; run in a pod, or set KUBECONFIG")?;
    // Callers try again by themselves, and have to know how long they have gone without an answer.
    config.default_retry = false;
    Ok(config.try_into()?)
}
