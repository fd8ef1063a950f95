//! The server's certificate, which is read again when its files change.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

pub(crate) const HTTP2: &str = "h2";

type Versions = [Option<SystemTime>; 2];

#[derive(Debug)]
pub struct Certificate {
    files: [PathBuf; 2],
    loaded: Mutex<(Versions, Arc<ServerConfig>)>,
}

fn versions(files: &[PathBuf; 2]) -> Versions {
    files.each_ref().map(|file| file.metadata().and_then(|found| found.modified()).ok())
}

/// Windows editors begin a file with a mark that would hide its first line.
fn read(file: &Path) -> Result<Vec<u8>> {
    let text = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).into())
}

fn load([chain_file, key_file]: &[PathBuf; 2]) -> Result<Arc<ServerConfig>> {
    let chain =
        CertificateDer::pem_slice_iter(&read(chain_file)?).collect::<Result<Vec<_>, _>>().unwrap_or_default();
    ensure!(!chain.is_empty(), "{} holds no certificate in PEM", chain_file.display());
    let key = PrivateKeyDer::from_pem_slice(&read(key_file)?).ok();
    let key = key.with_context(|| {
        format!("{} holds no private key in PEM without a passphrase", key_file.display())
    })?;
    hibernal_engine::tls::server(chain, key, &[HTTP2, "http/1.1"]).with_context(|| {
        format!("{} does not go with the first certificate in {}", key_file.display(), chain_file.display())
    })
}

impl Certificate {
    pub fn open(chain: PathBuf, key: PathBuf) -> Result<Self> {
        let files = [chain, key];
        Ok(Self { loaded: (versions(&files), load(&files)?).into(), files })
    }

    /// While the files are unfit, as half way through a renewal, the last good ones are used. Blocks.
    pub(crate) fn current(&self) -> Arc<ServerConfig> {
        let (mut loaded, now) = (self.loaded.lock(), versions(&self.files));
        if std::mem::replace(&mut loaded.0, now) != now {
            match load(&self.files) {
                Ok(config) => loaded.1 = config,
                Err(error) => tracing::warn!("keeping the old certificate: {error:#}"),
            }
        }
        loaded.1.clone()
    }
}
