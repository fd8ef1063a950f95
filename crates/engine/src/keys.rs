//! API keys, and what derives from the installation's master key.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use chacha20poly1305::aead::{Aead, Payload};
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};
use hibernal_catalog::{Catalog, Change};
use hibernal_protocol::Env;

use crate::Result;
use crate::data_directory::{ADMIN_KEY_FILE, read_or_create, replace};
use crate::model::{ApiKey, Sandbox, SandboxId, TeamId};

const MASTER_KEY_FILE: &str = "master.key";
/// The version of the master key's file, and of what is sealed with it.
const FORMAT: &str = "v1:";
const SHORTEST_KEY: usize = 16;

/// Whoever holds a valid key.
#[derive(Debug, Clone)]
pub struct Caller {
    pub team: TeamId,
}

/// The tokens of a sandbox.
#[derive(Debug, Clone, Copy)]
pub enum Token {
    /// Commands and files.
    Access,
    /// Private ports.
    Traffic,
}

pub(crate) struct Keys {
    master: [u8; 32],
    by_hash: HashMap<String, Caller>,
}

impl fmt::Debug for Keys {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Keys").finish_non_exhaustive()
    }
}

fn hash(key: &str) -> String {
    blake3::hash(key.as_bytes()).to_string()
}

impl Keys {
    pub(crate) async fn open(
        directory: &Path,
        admin_key: Option<&str>,
        catalog: &Catalog,
    ) -> anyhow::Result<Self> {
        let mut keys = catalog.keys().await?;
        let master = read_master_key(&directory.join(MASTER_KEY_FILE), keys.is_empty())?;
        let admin = hash(&read_admin_key(&directory.join(ADMIN_KEY_FILE), admin_key)?);
        if keys.iter().all(|key| key.hash != admin) {
            let key = ApiKey { hash: admin, team: TeamId::default(), name: "admin".into() };
            catalog.commit(vec![Change::PutKey(key)]).await?;
            keys = catalog.keys().await?;
        }
        Ok(Self {
            master,
            by_hash: keys.into_iter().map(|key| (key.hash, Caller { team: key.team })).collect(),
        })
    }

    pub(crate) fn authenticate(&self, key: &str) -> Option<Caller> {
        self.by_hash.get(&hash(key)).cloned()
    }

    /// Tokens are derived, so none is stored.
    pub(crate) fn token(&self, sandbox: &Sandbox, token: Token) -> String {
        let purpose = match token {
            Token::Access => "access",
            Token::Traffic => "traffic",
        };
        self.derive(&format!("{purpose} token {} {}", sandbox.id, sandbox.token_rotation)).to_string()
    }

    fn derive(&self, purpose: &str) -> blake3::Hash {
        blake3::keyed_hash(&self.master, purpose.as_bytes())
    }

    fn cipher(&self) -> XChaCha20Poly1305 {
        XChaCha20Poly1305::new(self.derive("variables").as_bytes().into())
    }

    pub(crate) fn seal(&self, id: &SandboxId, env: &Env) -> Result<String> {
        let nonce: [u8; 24] = rand::random();
        let plain = serde_json::to_vec(env).map_err(anyhow::Error::from)?;
        let sealed =
            self.cipher().encrypt(&nonce.into(), Payload { msg: &plain, aad: id.as_str().as_bytes() });
        let sealed = sealed.map_err(|_| anyhow!("cannot encrypt the sandbox's variables"))?;
        Ok(format!("{FORMAT}{}", BASE64_STANDARD.encode([&nonce[..], &sealed].concat())))
    }

    pub(crate) fn unseal(&self, id: &SandboxId, sealed: &str) -> Result<Env> {
        let open = || {
            let bytes = BASE64_STANDARD.decode(sealed.strip_prefix(FORMAT)?).ok()?;
            let (nonce, msg) = bytes.split_first_chunk::<24>()?;
            let plain = self.cipher().decrypt(nonce.into(), Payload { msg, aad: id.as_str().as_bytes() });
            serde_json::from_slice(&plain.ok()?).ok()
        };
        Ok(open().context(
            "cannot decrypt the sandbox's variables; is master.key the one that it was made with?",
        )?)
    }
}

fn read_master_key(path: &Path, first_start: bool) -> anyhow::Result<[u8; 32]> {
    ensure!(first_start || path.exists(), "{} is missing; restore it from a backup", path.display());
    let text = read_or_create(path, || format!("{FORMAT}{}", hex::encode(rand::random::<[u8; 32]>())))?;
    let key = text.strip_prefix(FORMAT).and_then(|key| hex::decode(key).ok()?.try_into().ok());
    key.with_context(|| format!("{} is damaged, or from a newer Hibernal", path.display()))
}

fn read_admin_key(path: &Path, given: Option<&str>) -> anyhow::Result<String> {
    let is_fit = |key: &str| key.len() >= SHORTEST_KEY && key.bytes().all(|byte| byte.is_ascii_graphic());
    let rule = format!("must have at least {SHORTEST_KEY} characters, all ASCII and none a space");
    ensure!(given.is_none_or(is_fit), "the API key {rule}");
    // Older E2B SDKs accept keys of this form only.
    let kept = read_or_create(path, || format!("e2b_{}", hex::encode(rand::random::<[u8; 20]>())))?;
    match given {
        Some(given) if given != kept => replace(path, given).map(|()| given.into()),
        _ if is_fit(&kept) => Ok(kept),
        _ => Err(anyhow!("the key in {} {rule}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_open_only_with_their_key_and_sandbox() {
        let keys = |byte| Keys { master: [byte; 32], by_hash: HashMap::new() };
        let (id, env) = (SandboxId::random(), Env::from([("TOKEN".into(), "hunter2".into())]));
        let sealed = keys(1).seal(&id, &env).unwrap();
        assert_eq!(keys(1).unseal(&id, &sealed).unwrap(), env);
        assert!(keys(2).unseal(&id, &sealed).is_err());
        assert!(keys(1).unseal(&SandboxId::random(), &sealed).is_err());
    }
}
