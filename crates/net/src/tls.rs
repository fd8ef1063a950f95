//! TLS, with the process's own provider.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Result};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, Error, RootCertStore, ServerConfig, SignatureScheme,
    WantsVerifier,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

fn provider() -> Result<Arc<CryptoProvider>> {
    CryptoProvider::get_default().cloned().context("no provider of cryptography is installed")
}

pub(crate) fn client() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>> {
    Ok(ClientConfig::builder_with_provider(provider()?).with_safe_default_protocol_versions()?)
}

/// `protocols` are for ALPN, the best first.
pub fn server(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    protocols: &[&str],
) -> Result<Arc<ServerConfig>> {
    let builder = ServerConfig::builder_with_provider(provider()?).with_safe_default_protocol_versions()?;
    let mut config = builder.with_no_client_auth().with_single_cert(chain, key)?;
    config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
    Ok(config.into())
}

/// Both ends of a connection between two who have the same secret. Neither accepts anybody else.
#[derive(Debug, Clone)]
pub struct Mutual {
    pub server: Arc<ServerConfig>,
    client: Arc<ClientConfig>,
}

impl Mutual {
    const NAME: &str = "node.hibernal";
    /// What PKCS #8 puts before the seed of an Ed25519 key, by RFC 8410.
    const KEY_HEADER: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

    /// The secret is the key of the one authority that is trusted, so no certificate has to be handed out or renewed.
    pub fn new(secret: &[u8; 32]) -> Result<Self> {
        let secret = PrivatePkcs8KeyDer::from([&Self::KEY_HEADER[..], secret].concat());
        let (mut params, mut roots) = (CertificateParams::default(), RootCertStore::empty());
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let authority = CertifiedIssuer::self_signed(params, KeyPair::try_from(&secret)?)?;
        roots.add(authority.der().clone())?;

        let (own, roots) = (KeyPair::generate()?, Arc::new(roots));
        let chain =
            vec![CertificateParams::new([Self::NAME.into()])?.signed_by(&own, &authority)?.der().clone()];
        let key = PrivateKeyDer::from(own);
        let server = ServerConfig::builder_with_provider(provider()?)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()?).build()?,
            )
            .with_single_cert(chain.clone(), key.clone_key())?;
        let client = client()?.with_root_certificates(roots).with_client_auth_cert(chain, key)?;
        Ok(Self { server: server.into(), client: client.into() })
    }

    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(&self, stream: S) -> io::Result<TlsStream<S>> {
        let name = ServerName::try_from(Self::NAME).map_err(io::Error::other)?;
        TlsConnector::from(self.client.clone()).connect(name, stream).await
    }
}

/// For a server in a sandbox. The stream leads nowhere else, so a certificate would prove nothing.
pub async fn connect_unverified<S: AsyncRead + AsyncWrite + Unpin>(stream: S) -> io::Result<TlsStream<S>> {
    let configure = || {
        let verifier = Anybody(provider()?.signature_verification_algorithms.supported_schemes());
        let config = client()?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        anyhow::Ok((Arc::new(config.with_no_client_auth()), ServerName::try_from("localhost")?))
    };
    let (config, name) = configure().map_err(io::Error::other)?;
    TlsConnector::from(config).connect(name, stream).await
}

#[derive(Debug)]
struct Anybody(Vec<SignatureScheme>);

impl ServerCertVerifier for Anybody {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.clone()
    }
}
