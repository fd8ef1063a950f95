//! Blobs, and the packs that hold them one after another.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, Result};

pub(crate) const PACK_MAGIC: &[u8] = b"hibpack1";
/// A pack is closed once it has reached this size.
pub(crate) const PACK_SIZE: usize = 8 << 20;
const MAX_BLOB: u32 = 16 << 20;
const COMPRESSION_LEVEL: i32 = 1;

/// Hex in JSON, and the plain bytes in a tree.
macro_rules! byte_id {
    ($(#[$doc:meta])* $name:ident, $length:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) struct $name([u8; $length]);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(&hex::encode(self.0))
            }
        }

        impl FromStr for $name {
            type Err = hex::FromHexError;

            fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
                hex::FromHex::from_hex(text).map(Self)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, to: S) -> std::result::Result<S::Ok, S::Error> {
                if to.is_human_readable() { hex::serialize(self.0, to) } else { self.0.serialize(to) }
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(from: D) -> std::result::Result<Self, D::Error> {
                if from.is_human_readable() { hex::deserialize(from) } else { Deserialize::deserialize(from) }.map(Self)
            }
        }
    };
}

byte_id!(Hash, 32);
byte_id!(
    /// Milliseconds since 1970 in six bytes, and ten that are random but for the last bit, which is set if
    /// the blobs that were first put in the pack are enciphered.
    PackId,
    16
);

impl Hash {
    pub(crate) fn of(data: &[u8]) -> Self {
        Self(blake3::hash(data).into())
    }
}

impl PackId {
    pub(crate) fn new(is_sealed: bool) -> Self {
        let millis = Timestamp::now().as_millisecond() as u128;
        Self((millis << 80 | rand::random::<u128>() >> 49 << 1 | u128::from(is_sealed)).to_be_bytes())
    }

    pub(crate) fn is_sealed(self) -> bool {
        self.0[15] & 1 == 1
    }

    pub(crate) fn bytes(self) -> [u8; 16] {
        self.0
    }

    pub(crate) fn made_at(self) -> Timestamp {
        Timestamp::from_millisecond((u128::from_be_bytes(self.0) >> 80) as i64).unwrap_or(Timestamp::MAX)
    }

    pub(crate) fn object(self, team: &str) -> String {
        format!("{team}/packs/{self}")
    }
}

/// Where in which pack.
pub(crate) type Place = (PackId, u32);

/// Some bytes, by their hash and by where they were put. Since a reference says both, no index is needed to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blob {
    pub(crate) hash: Hash,
    pub(crate) pack: PackId,
    pub(crate) offset: u32,
    /// In the pack. Less than `size` means compressed.
    pub(crate) length: u32,
    pub(crate) size: u32,
}

/// A blob that is ready for a pack.
pub(crate) struct Packed {
    pub(crate) hash: Hash,
    pub(crate) size: u32,
    pub(crate) stored: Vec<u8>,
}

pub(crate) struct Compressor(zstd::bulk::Compressor<'static>);

impl Compressor {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?))
    }

    pub(crate) fn pack(&mut self, hash: Hash, data: &[u8]) -> Result<Packed> {
        if data.len() > MAX_BLOB as usize {
            return Err(anyhow::anyhow!("{} bytes are too many for one blob", data.len()).into());
        }
        let compressed = self.0.compress(data)?;
        let stored = if compressed.len() < data.len() { compressed } else { data.into() };
        Ok(Packed { hash, size: data.len() as u32, stored })
    }
}

impl Blob {
    pub(crate) fn place(&self) -> Place {
        (self.pack, self.offset)
    }

    pub(crate) fn is_plausible(&self) -> bool {
        (1..=self.size).contains(&self.length) && self.size <= MAX_BLOB
    }

    /// `object` is where `stored` came from.
    pub(crate) fn unpack(
        &self,
        stored: bytes::Bytes,
        object: impl FnOnce() -> String,
    ) -> Result<bytes::Bytes> {
        thread_local!(static DECOMPRESSOR: std::cell::RefCell<zstd::bulk::Decompressor<'static>> = Default::default());
        let data = match self.length < self.size {
            true => DECOMPRESSOR
                .with_borrow_mut(|zstd| zstd.decompress(&stored, self.size as usize))
                .ok()
                .map(Into::into),
            false => Some(stored),
        };
        data.filter(|data| data.len() == self.size as usize && Hash::of(data) == self.hash)
            .ok_or_else(|| Error::corrupt(object(), "a blob in it does not have its hash"))
    }
}
