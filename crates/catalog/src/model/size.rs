//! An amount of memory or disk.

use std::fmt;
use std::str::FromStr;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

/// Bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Size(pub u64);

impl Size {
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    pub const fn gib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }

    pub const fn whole_mib(self) -> u64 {
        self.0 >> 20
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        ByteSize(self.0).fmt(formatter)
    }
}

impl FromStr for Size {
    type Err = String;

    /// A bare number is refused: whoever types `--memory 512` does not mean bytes.
    fn from_str(text: &str) -> Result<Self, String> {
        let size = text.trim().parse::<ByteSize>().ok().filter(|_| text.contains(char::is_alphabetic));
        size.map(|size| Self(size.0))
            .ok_or_else(|| format!("{text:?} is not a size with a unit, such as 512MiB or 2GB"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in
            [("5GB", 5_000_000_000), (" 5 GiB ", 5 << 30), ("1.5gib", 3 << 29), ("512Mi", 512 << 20)]
        {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
        for text in ["512", "", "-1GiB", "GiB", "1,5GB", "2 bananas"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
