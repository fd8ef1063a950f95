//! Leases. Every write names the version that it replaces, so of a renewal and a seizure only one succeeds.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::{self as wire, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams, Preconditions};
use kube::{Api, ResourceExt};

const CLUSTER_LABEL: &str = "hibernal.dev/cluster";

/// Those of one cluster.
#[derive(Clone)]
pub struct Leases {
    api: Api<wire::Lease>,
    cluster: String,
    /// For one request.
    patience: Duration,
}

impl fmt::Debug for Leases {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Leases").field("cluster", &self.cluster).finish_non_exhaustive()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lease {
    pub node: String,
    /// Absent for one that does not exist.
    pub version: Option<Version>,
    /// In whole seconds.
    pub duration: Duration,
    /// Another node has given this one up for lost.
    pub is_seized: bool,
}

/// Without the uid, Kubernetes would take a write to a Lease that has been deleted for the making of a new one.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Version {
    uid: Option<String>,
    resource_version: Option<String>,
}

impl Lease {
    pub fn missing(node: &str, duration: Duration) -> Self {
        Self { node: node.into(), version: None, duration, is_seized: false }
    }

    fn of(found: wire::Lease) -> Self {
        let (name, spec) = (found.name_any(), found.spec.unwrap_or_default());
        Self {
            node: name.rsplit('-').next().unwrap_or_default().into(),
            version: Some(Version {
                uid: found.metadata.uid,
                resource_version: found.metadata.resource_version,
            }),
            duration: Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0).unsigned_abs().into()),
            is_seized: spec.holder_identity.is_none_or(|holder| holder.is_empty()),
        }
    }
}

impl Leases {
    /// Makes no request.
    pub async fn open(cluster: &str, patience: Duration) -> Result<Self> {
        Ok(Self { api: Api::default_namespaced(crate::client().await?), cluster: cluster.into(), patience })
    }

    fn name(&self, node: &str) -> String {
        format!("{}-{node}", self.cluster)
    }

    /// `None` where the Lease is missing, or is not as the request expects.
    async fn ask<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<Option<T>> {
        match tokio::time::timeout(self.patience, request).await.ok().context("Kubernetes does not answer")? {
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(None),
            Err(kube::Error::Api(status)) => anyhow::bail!("Kubernetes refuses: {}", status.message),
            answer => answer.map(Some).context("cannot reach Kubernetes"),
        }
    }

    pub async fn read(&self, node: &str) -> Result<Option<Lease>> {
        Ok(self.ask(self.api.get(&self.name(node))).await?.map(Lease::of))
    }

    pub async fn list(&self) -> Result<Vec<Lease>> {
        let own = ListParams::default().labels(&format!("{CLUSTER_LABEL}={}", self.cluster));
        let found = self.ask(self.api.list(&own)).await?.context("Kubernetes has no Leases")?;
        Ok(found.into_iter().map(Lease::of).collect())
    }

    /// Returns it with its new version, unless it no longer had the one that is given.
    pub async fn write(&self, lease: &Lease) -> Result<Option<Lease>> {
        let (name, options) = (self.name(&lease.node), PostParams::default());
        let Version { uid, resource_version } = lease.version.clone().unwrap_or_default();
        let wanted = wire::Lease {
            metadata: ObjectMeta {
                name: Some(name.clone()),
                labels: Some([(CLUSTER_LABEL.into(), self.cluster.clone())].into()),
                uid,
                resource_version,
                ..ObjectMeta::default()
            },
            spec: Some(LeaseSpec {
                holder_identity: (!lease.is_seized).then(|| lease.node.clone()),
                lease_duration_seconds: Some(lease.duration.as_secs().try_into()?),
                renew_time: Some(MicroTime(Timestamp::now())),
                ..LeaseSpec::default()
            }),
        };
        let written = match lease.version {
            Some(_) => self.ask(self.api.replace(&name, &options, &wanted)).await?,
            None => self.ask(self.api.create(&options, &wanted)).await?,
        };
        Ok(written.map(Lease::of))
    }

    /// Unless it has changed.
    pub async fn delete(&self, lease: &Lease) -> Result<()> {
        let Version { uid, resource_version } = lease.version.clone().unwrap_or_default();
        let options = DeleteParams::default().preconditions(Preconditions { uid, resource_version });
        self.ask(self.api.delete(&self.name(&lease.node), &options)).await.map(drop)
    }
}
