//! Applying one layer of an OCI image, in a process that is confined to the root directory.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use tar::{Archive, Entry};

use super::member::Members;
use super::meter::Meter;
use super::remove;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";

pub(super) fn apply(digest: Option<&str>, diff_id: &str) -> Result<()> {
    let digest = digest.filter(|digest| *digest != diff_id);
    let (outer, inner) = (digest.map_or_else(Meter::default, |_| Meter::summing()), Meter::summing());
    let input = || outer.on(io::stdin(), None);
    let mut compressed = input();
    let mut plain: Box<dyn Read> = Box::new(io::empty());
    // Some builders write a layer that changes nothing as no bytes at all.
    if !compressed.fill_buf()?.is_empty() {
        plain = niffler::get_reader(Box::new(compressed)).context("it is no tar")?.0;
    }
    let mut archive = Archive::new(inner.on(plain, Some(&outer)));
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(true);
    let mut layer = Layer::default();
    archive.entries()?.try_for_each(|entry| layer.add(&mut entry.context("it is damaged or cut short")?))?;
    layer.members.finish()?;
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    io::copy(&mut input(), &mut io::sink())?;
    digest.map_or(Ok(()), |digest| outer.require_digest(digest))?;
    inner.require_digest(diff_id)
}

#[derive(Default)]
struct Layer {
    members: Members,
    /// What this layer has brought, with the directories above. Whiteouts apply only to the layers below.
    own: HashSet<PathBuf>,
    /// The last directory that was found to be reached safely.
    checked: PathBuf,
}

impl Layer {
    fn add(&mut self, entry: &mut Entry<impl Read>) -> Result<()> {
        let path = Members::path(entry, Path::new("/"))?;
        ensure!(
            path.components().all(|part| part != Component::ParentDir),
            "the name {path:?} leads out of it"
        );
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            return self.members.unpack(entry, Path::new("/"));
        };
        if parent != self.checked {
            parent.ancestors().try_for_each(require_inward)?;
            self.checked = parent.into();
        }
        match name.as_bytes().strip_prefix(WHITEOUT) {
            Some(OPAQUE) => self.hide_contents(parent)?,
            Some(hidden) => {
                ensure!(![&b""[..], b".", b".."].contains(&hidden), "the name {path:?} leads out of it");
                self.hide(&parent.join(OsStr::from_bytes(hidden)))?;
            }
            None => {
                // Only a directory over a directory keeps what was there.
                if path
                    .symlink_metadata()
                    .is_ok_and(|there| !there.is_dir() || !entry.header().entry_type().is_dir())
                {
                    remove(&path)?;
                }
                self.members.unpack(entry, Path::new("/"))?;
                path.ancestors().take_while(|path| self.own.insert(path.into())).for_each(drop);
            }
        }
        Ok(())
    }

    fn hide(&self, path: &Path) -> io::Result<()> {
        if self.own.contains(path) { self.hide_contents(path) } else { remove(path) }
    }

    fn hide_contents(&self, directory: &Path) -> io::Result<()> {
        match directory.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            true => fs::read_dir(directory)?.try_for_each(|entry| self.hide(&entry?.path())),
            false => Ok(()),
        }
    }
}

/// Such a link could do no harm here, but only an attack on an unpacker writes through one.
fn require_inward(path: &Path) -> Result<()> {
    let (Ok(target), Some(Ok(directory))) = (path.read_link(), path.parent().map(Path::canonicalize)) else {
        return Ok(());
    };
    let depth = directory.join(&target).components().try_fold(0usize, |depth, part| match part {
        Component::ParentDir => depth.checked_sub(1),
        Component::Normal(_) => Some(depth + 1),
        _ => Some(depth),
    });
    ensure!(
        depth.is_some() && path.is_dir(),
        "it writes through {path:?}, a link that leads out of the image to {target:?}"
    );
    Ok(())
}
