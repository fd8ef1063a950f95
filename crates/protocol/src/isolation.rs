//! What stands between a sandbox and its host.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The weakest first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Isolation {
    #[default]
    Container,
    Gvisor,
    Microvm,
}

impl Isolation {
    pub const ALL: [Self; 3] = [Self::Container, Self::Gvisor, Self::Microvm];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Container => "container",
            Self::Gvisor => "gvisor",
            Self::Microvm => "microvm",
        }
    }

    /// Its disk is then one file, with a filesystem in it that the host never reads.
    pub fn has_disk_image(self) -> bool {
        self == Self::Microvm
    }
}

impl fmt::Display for Isolation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

impl FromStr for Isolation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|it| it.as_str().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| format!("{text:?} is no isolation; there are container, gvisor and microvm"))
    }
}
