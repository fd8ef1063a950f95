//! Encryption of what is stored. A record is sealed whole. A blob is only enciphered, since its hash, which a sealed
//! record leads to, already vouches for it; so it keeps its length and can still be read by range, or moved.

use std::fmt;

use chacha20::XChaCha20;
use chacha20::cipher::{KeyIvInit, StreamCipher};
use chacha20poly1305::aead::{Aead, Payload};
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};

use crate::blob::Place;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) struct Sealing {
    records: [u8; 32],
    blobs: [u8; 32],
    /// Whether what is written is encrypted. Every object says for itself whether it is.
    pub(crate) is_on: bool,
}

impl fmt::Debug for Sealing {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Sealing").field("is_on", &self.is_on).finish_non_exhaustive()
    }
}

impl Sealing {
    pub(crate) fn new(key: &[u8; 32], is_on: bool) -> Self {
        let derive = |purpose: &[u8]| blake3::keyed_hash(key, purpose).into();
        Self { records: derive(b"records"), blobs: derive(b"blobs"), is_on }
    }

    /// It opens under this name only.
    pub(crate) fn seal(&self, name: &str, msg: &[u8]) -> Result<Vec<u8>> {
        let (nonce, cipher) = (rand::random::<[u8; 24]>(), XChaCha20Poly1305::new(&self.records.into()));
        let sealed = cipher.encrypt(&nonce.into(), Payload { msg, aad: name.as_bytes() });
        Ok([&nonce[..], &sealed.map_err(|_| anyhow::anyhow!("cannot encrypt {name}"))?].concat())
    }

    pub(crate) fn open(&self, name: &str, sealed: &[u8]) -> Result<Vec<u8>> {
        let cipher = XChaCha20Poly1305::new(&self.records.into());
        let open = |(nonce, msg): (&[u8; 24], _)| {
            cipher.decrypt(nonce.into(), Payload { msg, aad: name.as_bytes() }).ok()
        };
        sealed
            .split_first_chunk()
            .and_then(open)
            .ok_or_else(|| Error::corrupt(name, "it was altered, or is encrypted under another master key"))
    }

    /// Enciphers or deciphers the blob that was first put at this place. No place is ever given out twice.
    pub(crate) fn apply(&self, (pack, offset): Place, data: &mut [u8]) {
        let mut nonce = [0; 24];
        nonce[..16].copy_from_slice(&pack.bytes());
        nonce[20..].copy_from_slice(&offset.to_be_bytes());
        XChaCha20::new(&self.blobs.into(), &nonce.into()).apply_keystream(data);
    }
}
