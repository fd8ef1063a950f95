//! The two members that make a tar an export, as the helper that unpacks one reads them.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tar::Entry;

pub const FORMAT: u32 = 1;
pub const DIRECTORY: &str = "/.hibernal-export";
/// The first member.
pub const MANIFEST: &str = ".hibernal-export/manifest.json";
/// The last.
pub const CHECKSUMS: &str = ".hibernal-export/SHA256SUMS";

pub(super) fn is_named(entry: &Entry<impl Read>, name: &str) -> bool {
    entry.path().is_ok_and(|path| path == Path::new(name))
}

pub(super) fn is_of_whole_root(manifest: impl Read) -> Result<bool> {
    #[derive(Deserialize)]
    struct Manifest {
        format: u32,
        #[serde(default)]
        paths: serde_json::Value,
    }
    let Manifest { format, paths } =
        serde_json::from_reader(manifest).context("the export's manifest is damaged")?;
    ensure!(format == FORMAT, "the export has format {format}, which needs a newer Hibernal");
    Ok(paths == serde_json::json!(["/"]))
}

/// Compares the files below the root with their checksums.
pub(super) fn check(sums: impl Read) -> Result<()> {
    for line in BufReader::new(sums).split(b'\n') {
        let line = line?;
        let (sum, name) = line
            .strip_prefix(b"\\")
            .unwrap_or(&line)
            .split_at_checked(66)
            .context("the export's checksums are damaged")?;
        let path = unescape(name);
        let found = digest(&path).with_context(|| format!("the export lacks {path:?}"))?;
        ensure!(
            sum.starts_with(found.as_bytes()),
            "the export is damaged: {path:?} does not have its checksum"
        );
    }
    Ok(())
}

fn unescape(name: &[u8]) -> PathBuf {
    let mut bytes = name.iter().copied();
    let plain = std::iter::from_fn(|| match bytes.next()? {
        b'\\' => bytes.next().map(|code| {
            [(b'n', b'\n'), (b'r', b'\r')].iter().find(|it| it.0 == code).map_or(code, |it| it.1)
        }),
        byte => Some(byte),
    });
    OsStr::from_bytes(&plain.collect::<Vec<_>>()).into()
}

fn digest(path: &Path) -> io::Result<String> {
    // A FIFO would wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let (mut file, mut hasher) = (BufReader::with_capacity(128 << 10, file), Sha256::new());
    while let data @ [_, ..] = file.fill_buf()? {
        hasher.update(data);
        let length = data.len();
        file.consume(length);
    }
    Ok(hex::encode(hasher.finalize()))
}
