//! The installation's two keys: the master key, with what derives from it, and the operator's API key.

use std::fmt;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use chacha20poly1305::aead::{Aead, Payload};
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};
use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::data_directory::{ADMIN_KEY_FILE, MASTER_KEY_FILE, read_or_create, replace};
use crate::{Result, Settings};

/// The version of the master key's file, and of what is sealed with it.
const FORMAT: &str = "v1:";
/// Marks what was recovered without its master key. It reads as empty until that key is back.
const LOCKED: &str = "locked:";
const SHORTEST_KEY: usize = 16;

pub(crate) struct Keys {
    master: RwLock<[u8; 32]>,
}

impl fmt::Debug for Keys {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Keys").finish_non_exhaustive()
    }
}

/// Older E2B SDKs accept keys of this form only.
pub(crate) fn random_api_key() -> String {
    format!("e2b_{}", hex::encode(rand::random::<[u8; 20]>()))
}

impl Keys {
    /// Returns the operator's API key too.
    pub(crate) fn open(settings: &mut Settings, first_start: bool) -> anyhow::Result<(Self, String)> {
        let directory = &settings.data_directory;
        let master =
            read_master_key(&directory.join(MASTER_KEY_FILE), settings.master_key.take(), first_start)?;
        let admin = read_admin_key(&directory.join(ADMIN_KEY_FILE), settings.admin_key.take().as_deref())?;
        Ok((Self { master: master.into() }, admin))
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
        if self.unseal::<hibernal_protocol::Env>(id, sealed).is_err() {
            sealed.insert_str(0, LOCKED);
        }
    }

    pub(crate) fn for_store(&self) -> [u8; 32] {
        store_key(&self.master.read())
    }

    pub(crate) fn derive(&self, purpose: &str) -> blake3::Hash {
        blake3::keyed_hash(&self.master.read(), purpose.as_bytes())
    }

    fn cipher(&self) -> XChaCha20Poly1305 {
        XChaCha20Poly1305::new(self.derive("variables").as_bytes().into())
    }

    /// `id` is whose it is: a sandbox, a team or a secret.
    pub(crate) fn seal(&self, id: &impl fmt::Display, value: &impl Serialize) -> Result<String> {
        let nonce: [u8; 24] = rand::random();
        let plain = serde_json::to_vec(value).map_err(anyhow::Error::from)?;
        let sealed =
            self.cipher().encrypt(&nonce.into(), Payload { msg: &plain, aad: id.to_string().as_bytes() });
        let sealed = sealed.map_err(|_| anyhow!("cannot encrypt the sandbox's variables"))?;
        Ok(format!("{FORMAT}{}", BASE64_STANDARD.encode([&nonce[..], &sealed].concat())))
    }

    pub(crate) fn unseal<T: DeserializeOwned + Default>(
        &self,
        id: &impl fmt::Display,
        sealed: &str,
    ) -> Result<T> {
        let open = || {
            let bytes =
                BASE64_STANDARD.decode(sealed.trim_start_matches(LOCKED).strip_prefix(FORMAT)?).ok()?;
            let (nonce, msg) = bytes.split_first_chunk::<24>()?;
            let plain = self.cipher().decrypt(nonce.into(), Payload { msg, aad: id.to_string().as_bytes() });
            serde_json::from_slice(&plain.ok()?).ok()
        };
        Ok(open().or_else(|| sealed.starts_with(LOCKED).then(T::default)).context(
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

    pub(crate) fn for_store(&self) -> [u8; 32] {
        store_key(&self.0)
    }
}

fn store_key(master: &[u8; 32]) -> [u8; 32] {
    blake3::keyed_hash(master, b"store").into()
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
    let kept = read_or_create(path, random_api_key)?;
    match given {
        Some(given) if given != kept => replace(path, given).map(|()| given.into()),
        _ if is_fit(&kept) => Ok(kept),
        _ => Err(anyhow!("the key in {} {rule}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use hibernal_protocol::Env;

    use super::*;
    use crate::model::SandboxId;

    #[test]
    fn variables_open_only_with_their_key_and_sandbox() {
        let keys = |byte| Keys { master: [byte; 32].into() };
        let (id, env) = (SandboxId::random(), Env::from([("TOKEN".into(), "hunter2".into())]));
        let sealed = keys(1).seal(&id, &env).unwrap();
        assert_eq!(keys(1).unseal::<Env>(&id, &sealed).unwrap(), env);
        assert!(keys(2).unseal::<Env>(&id, &sealed).is_err());
        assert!(keys(1).unseal::<Env>(&SandboxId::random(), &sealed).is_err());
    }
}
