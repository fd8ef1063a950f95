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
use parking_lot::RwLock;

use crate::data_directory::{ADMIN_KEY_FILE, MASTER_KEY_FILE, read_or_create, replace};
use crate::model::{ApiKey, Sandbox, TeamId};
use crate::{Result, Settings};

/// The version of the master key's file, and of what is sealed with it.
const FORMAT: &str = "v1:";
/// Marks what was recovered without its master key. It reads as empty until that key is back.
const LOCKED: &str = "locked:";
const SHORTEST_KEY: usize = 16;
const ADMIN: &str = "admin";
/// The admin key of the server that this one recovered from. It works until this server's own is replaced.
const FORMER_ADMIN: &str = "former admin";

/// Whoever holds a valid key.
#[derive(Debug, Clone)]
pub struct Caller {
    pub team: TeamId,
    /// As events show it.
    pub name: String,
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
    master: RwLock<[u8; 32]>,
    by_hash: RwLock<HashMap<String, Caller>>,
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
    pub(crate) async fn open(settings: &mut Settings, catalog: &Catalog) -> anyhow::Result<Self> {
        let (directory, keys) = (&settings.data_directory, catalog.keys().await?);
        let master =
            read_master_key(&directory.join(MASTER_KEY_FILE), settings.master_key.take(), keys.is_empty())?;
        let admin =
            hash(&read_admin_key(&directory.join(ADMIN_KEY_FILE), settings.admin_key.take().as_deref())?);
        if keys.iter().all(|key| key.hash != admin || key.name != ADMIN) {
            let revoke = Change::DeleteKey { team: TeamId::default(), name: FORMER_ADMIN.into() };
            let key = ApiKey { hash: admin, team: TeamId::default(), name: ADMIN.into() };
            catalog.commit(vec![revoke, Change::PutKey(key)]).await?;
        }
        let keys = Self { master: master.into(), by_hash: RwLock::default() };
        keys.load(catalog).await?;
        Ok(keys)
    }

    async fn load(&self, catalog: &Catalog) -> Result<()> {
        let keys = catalog.keys().await?.into_iter();
        *self.by_hash.write() = keys
            .map(|key| (key.hash, Caller { team: key.team, name: format!("key {}", key.name) }))
            .collect();
        Ok(())
    }

    /// Adds another server's keys to this one's.
    pub(crate) async fn adopt(&self, catalog: &Catalog, mut keys: Vec<ApiKey>) -> Result<()> {
        // So that, of two for one name, the one that was in use comes last.
        keys.sort_by_key(|key| key.name == ADMIN);
        keys.retain(|key| !self.by_hash.read().contains_key(&key.hash));
        let rename =
            |key: ApiKey| if key.name == ADMIN { ApiKey { name: FORMER_ADMIN.into(), ..key } } else { key };
        catalog.commit(keys.into_iter().map(rename).map(Change::PutKey).collect()).await?;
        self.load(catalog).await
    }

    pub(crate) fn authenticate(&self, key: &str) -> Option<Caller> {
        self.by_hash.read().get(&hash(key)).cloned()
    }

    pub(crate) fn fingerprint(&self) -> String {
        fingerprint(&self.master.read())
    }

    /// Nothing may have been sealed with the key that it replaces. Blocks.
    pub(crate) fn replace_master(&self, directory: &Path, key: &MasterKey) -> anyhow::Result<()> {
        replace(&directory.join(MASTER_KEY_FILE), &format!("{FORMAT}{}", hex::encode(key.0)))?;
        *self.master.write() = key.0;
        Ok(())
    }

    /// For variables that come from the store.
    pub(crate) fn lock_if_foreign(&self, id: &impl fmt::Display, sealed: &mut String) {
        if self.unseal(id, sealed).is_err() {
            sealed.insert_str(0, LOCKED);
        }
    }

    /// Tokens are derived, so none is stored.
    pub(crate) fn token(&self, sandbox: &Sandbox, token: Token) -> String {
        let purpose = match token {
            Token::Access => "access",
            Token::Traffic => "traffic",
        };
        self.derive(&format!("{purpose} token {} {}", sandbox.id, sandbox.token_rotation)).to_string()
    }

    pub(crate) fn derive(&self, purpose: &str) -> blake3::Hash {
        blake3::keyed_hash(&self.master.read(), purpose.as_bytes())
    }

    fn cipher(&self) -> XChaCha20Poly1305 {
        XChaCha20Poly1305::new(self.derive("variables").as_bytes().into())
    }

    /// `id` is whose they are: a sandbox, or a team.
    pub(crate) fn seal(&self, id: &impl fmt::Display, env: &Env) -> Result<String> {
        let nonce: [u8; 24] = rand::random();
        let plain = serde_json::to_vec(env).map_err(anyhow::Error::from)?;
        let sealed =
            self.cipher().encrypt(&nonce.into(), Payload { msg: &plain, aad: id.to_string().as_bytes() });
        let sealed = sealed.map_err(|_| anyhow!("cannot encrypt the sandbox's variables"))?;
        Ok(format!("{FORMAT}{}", BASE64_STANDARD.encode([&nonce[..], &sealed].concat())))
    }

    pub(crate) fn unseal(&self, id: &impl fmt::Display, sealed: &str) -> Result<Env> {
        let open = || {
            let bytes =
                BASE64_STANDARD.decode(sealed.trim_start_matches(LOCKED).strip_prefix(FORMAT)?).ok()?;
            let (nonce, msg) = bytes.split_first_chunk::<24>()?;
            let plain = self.cipher().decrypt(nonce.into(), Payload { msg, aad: id.to_string().as_bytes() });
            serde_json::from_slice(&plain.ok()?).ok()
        };
        Ok(open().or_else(|| sealed.starts_with(LOCKED).then(Env::new)).context(
            "cannot decrypt the sandbox's variables; is master.key the one that it was made with?",
        )?)
    }
}

pub(crate) struct MasterKey([u8; 32]);

impl MasterKey {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let digits = text.trim_start_matches('\u{feff}').trim().strip_prefix(FORMAT)?;
        hex::decode(digits).ok()?.try_into().ok().map(Self)
    }

    pub(crate) fn fingerprint(&self) -> String {
        fingerprint(&self.0)
    }
}

fn fingerprint(master: &[u8; 32]) -> String {
    blake3::keyed_hash(master, b"fingerprint").to_hex()[..16].into()
}

fn read_master_key(path: &Path, given: Option<String>, first_start: bool) -> anyhow::Result<[u8; 32]> {
    let wanted = given.as_deref().map(MasterKey::parse);
    let wanted = wanted
        .map(|key| key.context("the master key that was given is not the text of a master.key"))
        .transpose()?;
    ensure!(
        first_start || wanted.is_some() || path.exists(),
        "{} is missing; restore it from a backup",
        path.display()
    );
    let text = read_or_create(path, || {
        given.unwrap_or_else(|| format!("{FORMAT}{}", hex::encode(rand::random::<[u8; 32]>())))
    })?;
    let key = MasterKey::parse(&text)
        .with_context(|| format!("{} is damaged, or from a newer Hibernal", path.display()))?;
    ensure!(
        wanted.is_none_or(|wanted| wanted.0 == key.0),
        "{} holds another master key than the one given",
        path.display()
    );
    Ok(key.0)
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
    use crate::model::SandboxId;

    #[test]
    fn variables_open_only_with_their_key_and_sandbox() {
        let keys = |byte| Keys { master: [byte; 32].into(), by_hash: RwLock::default() };
        let (id, env) = (SandboxId::random(), Env::from([("TOKEN".into(), "hunter2".into())]));
        let sealed = keys(1).seal(&id, &env).unwrap();
        assert_eq!(keys(1).unseal(&id, &sealed).unwrap(), env);
        assert!(keys(2).unseal(&id, &sealed).is_err());
        assert!(keys(1).unseal(&SandboxId::random(), &sealed).is_err());
    }
}
