//! Changing where a sandbox may connect to, and making it trust what opens its requests.

use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{TryStreamExt, stream};
use hibernal_protocol::{Env, WriteOptions};

use super::Sandbox;
use super::turn::Turn;
use crate::admission::require;
use crate::guest::Guest;
use crate::model::{self, Event, EventKind, Reason};
use crate::registry::Live;
use crate::{EgressChange, Error, ErrorKind, HeaderRules, Result, Right};

/// Where systems keep their authorities. The first that exists is copied to the first, with the team's added.
const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// From here `update-ca-certificates` puts it back.
const CERTIFICATE: &str = "/usr/local/share/ca-certificates/hibernal.crt";
const MAX_BUNDLE: usize = 8 << 20;
const PATIENCE: Duration = Duration::from_secs(5);

impl Sandbox {
    /// In any state. It applies to open connections too, and returns when the store knows. If it is refused, the old
    /// settings hold.
    pub async fn change_egress(&self, change: EgressChange) -> Result<()> {
        self.edit_egress(|_| Ok(change)).await
    }

    /// The same, for a change that depends on the present settings, which nothing else changes meanwhile.
    pub async fn edit_egress(
        &self,
        edit: impl FnOnce(&Self) -> Result<EgressChange> + Send + 'static,
    ) -> Result<()> {
        self.transition(move |turn| async move {
            let (engine, mut record, change) = (&turn.engine, turn.draft()?, edit(&turn)?);
            let old = engine.rules(&record).unwrap_or_else(|_| hibernal_net::Rules::closed());
            record.egress = engine.admit_egress(&record.team, record.egress, change).await?;
            let live = turn.live();
            if let Some(live) = &live {
                engine.network.enforce(&live.link, engine.rules(&record)?).await?;
            }
            let mut detail = record.egress.policy.to_string();
            detail.extend(record.egress.secrets.values().map(|name| format!("; secret {name}")));
            detail.extend(
                engine
                    .header_rules(&record.team, &record.egress)
                    .keys()
                    .map(|host| format!("; headers for {host}")),
            );
            let bindings = engine.vault(&record.team, &record.egress).unwrap_or_default().bindings;
            detail.extend(bindings.keys().map(|name| format!("; binding {name}")));
            detail.extend(record.egress.proxy.iter().map(|proxy| format!("; through {}", proxy.address)));
            let recorded = turn
                .announce(record, Event::now(EventKind::EgressChanged, Reason::Requested).about(detail))
                .await;
            match (live, turn.connected_guest()) {
                (Some(live), _) if recorded.is_err() => engine.network.enforce(&live.link, old).await?,
                (Some(live), Some(guest)) => turn.trust_authority(&live, &guest).await,
                _ => {}
            }
            recorded
        })
        .await?;
        self.await_store().await
    }

    /// Values may be credentials, so only those who could set them see them. Random placeholders are never shown.
    pub fn header_rules(&self) -> HeaderRules {
        let record = self.record();
        let mut rules = self.engine.header_rules(&record.team, &record.egress);
        let may_see = self.require(Right::Manage).is_ok();
        for headers in rules.values_mut() {
            headers.retain(|_, value| may_see && !crate::egress::has_random_placeholder(value));
        }
        rules
    }

    pub fn vault(&self) -> Option<crate::Vault> {
        let record = self.record();
        self.engine.vault(&record.team, &record.egress)
    }

    fn is_intercepted(&self, record: &model::Sandbox) -> bool {
        self.engine.intercepts(&record.team, &record.egress)
    }

    /// For programs that bring their own list of authorities.
    pub(super) fn trust_variables(&self, record: &model::Sandbox) -> Env {
        let bundled = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"];
        let all =
            bundled.map(|name| (name, BUNDLES[0])).into_iter().chain([("NODE_EXTRA_CA_CERTS", CERTIFICATE)]);
        match self.is_intercepted(record) {
            true => all.map(|(name, path)| (name.into(), path.into())).collect(),
            false => Env::new(),
        }
    }

    /// It is boxed, since a call to a file may lead to a wake, and a wake leads here.
    fn install(self, certificate: String) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move { self.add_to_bundle(certificate).await })
    }

    async fn add_to_bundle(&self, certificate: String) -> Result<()> {
        let (files, mut bundle) = (self.files(Some("0".into())), Vec::new());
        for (index, path) in BUNDLES.into_iter().enumerate() {
            let mut data = match files.read(path, 0, None).await {
                Err(error) if error.kind == ErrorKind::NotFound => continue,
                found => found?.1,
            };
            while let Some(chunk) = data.try_next().await? {
                bundle.extend(chunk);
                require(bundle.len() <= MAX_BUNDLE, || format!("{path} is too large"))?;
            }
            if index == 0 && String::from_utf8_lossy(&bundle).contains(&certificate) {
                return Ok(());
            }
            break;
        }
        bundle.extend(format!("\n{certificate}").bytes());
        for (path, data) in [(CERTIFICATE, Bytes::from(certificate)), (BUNDLES[0], bundle.into())] {
            let options = WriteOptions { atomic: true, ..WriteOptions::default() };
            files.write(path, options, stream::iter([Ok(data)])).await?;
        }
        Ok(())
    }
}

impl Turn {
    /// A sandbox that prevents this only fails to verify the hosts that get its secrets, so it starts all the same.
    pub(super) async fn trust_authority(&self, live: &Live, guest: &Guest) {
        let record = self.record();
        if live.trusts_authority.load(Ordering::Relaxed) || !self.is_intercepted(&record) {
            return;
        }
        let install = async {
            let certificate = self.engine.authority_of(&record.team).await?;
            Sandbox::clone(self).through(guest.clone()).install(certificate).await
        };
        match tokio::time::timeout(PATIENCE, install).await.unwrap_or(Err(Error::invalid("it took too long")))
        {
            Ok(()) => live.trusts_authority.store(true, Ordering::Relaxed),
            Err(error) => {
                tracing::warn!(sandbox = %record.id, "cannot install the team's authority: {error}")
            }
        }
    }
}
