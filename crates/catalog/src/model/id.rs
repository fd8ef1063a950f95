//! Identifiers.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
#[error("this is no id")]
pub struct InvalidId;

/// Lower-case letters and digits, so that an id fits in a host name.
const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyz0123456789";

macro_rules! text_id {
    ($(#[$doc:meta])* $name:ident $(, $length:literal)?) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub struct $name(pub(crate) String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(&self.0)
            }
        }

        $(
            impl $name {
                pub fn random() -> Self {
                    Self((0..$length).map(|_| char::from(ALPHABET[rand::random_range(..ALPHABET.len())])).collect())
                }
            }

            impl FromStr for $name {
                type Err = InvalidId;

                fn from_str(text: &str) -> Result<Self, InvalidId> {
                    let valid = text.len() == $length && text.bytes().all(|byte| ALPHABET.contains(&byte));
                    valid.then(|| Self(text.into())).ok_or(InvalidId)
                }
            }
        )?
    };
}

text_id!(
    /// 108 random bits: the id is all that protects a public port.
    SandboxId, 21
);
text_id!(SnapshotId, 21);
text_id!(VolumeId, 21);
text_id!(CommandId, 16);
text_id!(NodeId, 12);
text_id!(KeyId, 12);
text_id!(SecretId, 21);
text_id!(TeamId);

text_id!(BuildId);

impl BuildId {
    /// A UUID, since E2B's clients take nothing else.
    pub fn random() -> Self {
        Self(uuid::Builder::from_random_bytes(rand::random()).into_uuid().to_string())
    }
}

impl KeyId {
    /// So that a key which the operator gives has the same id on every server.
    pub fn of_hash(hash: &str) -> Self {
        Self(hash.chars().take(12).collect())
    }
}

impl From<&str> for TeamId {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl Default for TeamId {
    fn default() -> Self {
        Self("default".into())
    }
}

/// Names a template or a sandbox's disk in the pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SubvolumeId(pub u64);

impl SubvolumeId {
    /// A qgroup's number has room for 48 bits.
    pub fn random() -> Self {
        Self(rand::random_range(1..1 << 48))
    }

    pub(crate) fn column(self) -> i64 {
        self.0 as i64
    }
}

impl fmt::Display for SubvolumeId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:012x}", self.0)
    }
}
