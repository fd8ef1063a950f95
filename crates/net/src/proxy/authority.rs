//! The certificates that a sandbox sees for the hosts whose requests are opened.

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;

const CACHED_HOSTS: usize = 256;

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    hosts: quick_cache::sync::Cache<String, Arc<ServerConfig>>,
}

impl fmt::Debug for Authority {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Authority").finish_non_exhaustive()
    }
}

/// Certificates do not expire, since a sandbox may sleep for any time.
fn named(name: &str, hosts: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}

/// Stored certificates have this name, so it cannot change.
fn own_params() -> Result<CertificateParams> {
    let mut params = named("Hibernal egress authority", Vec::new())?;
    (params.is_ca, params.key_usages) =
        (IsCa::Ca(BasicConstraints::Constrained(0)), vec![KeyUsagePurpose::KeyCertSign]);
    Ok(params)
}

impl Authority {
    /// A certificate and its key, both in PEM.
    pub fn generate() -> Result<(String, String)> {
        let key = KeyPair::generate()?;
        Ok((own_params()?.self_signed(&key)?.pem(), key.serialize_pem()))
    }

    pub fn open(key: &str) -> Result<Self> {
        let issuer = Issuer::new(own_params()?, KeyPair::from_pem(key)?);
        Ok(Self { issuer, hosts: quick_cache::sync::Cache::new(CACHED_HOSTS) })
    }

    pub(super) fn pose_as(&self, host: &str) -> Result<Arc<ServerConfig>> {
        self.hosts.get_or_insert_with(host, || {
            let (mut params, key) = (named("Hibernal egress", vec![host.into()])?, KeyPair::generate()?);
            params.use_authority_key_identifier_extension = true;
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            let chain = vec![params.signed_by(&key, &self.issuer)?.der().clone()];
            crate::tls::server(chain, key.into(), &["http/1.1"])
        })
    }
}
