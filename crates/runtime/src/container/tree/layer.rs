//! Applying one layer of an OCI image, in a process that is confined to the root directory.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use tar::{Archive, Entry};

use super::member::Members;
use super::remove;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";
/// A layer may unpack to this, and to so many times its own size besides.
const ALLOWANCE: u64 = 256 << 20;
const GREATEST_RATIO: u64 = 100;
const BUFFER: usize = 256 << 10;

#[derive(Default)]
struct Tally {
    bytes: u64,
    sum: Option<Sha256>,
}

struct Metered<R> {
    inner: R,
    tally: Rc<RefCell<Tally>>,
    /// That of the compressed stream, for the one that comes out of it.
    origin: Option<Rc<RefCell<Tally>>>,
}

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, tally) = (self.inner.read(buffer)?, &mut *self.tally.borrow_mut());
        tally.bytes += count as u64;
        tally.sum.iter_mut().for_each(|sum| sum.update(&buffer[..count]));
        match self
            .origin
            .as_ref()
            .is_some_and(|origin| tally.bytes > ALLOWANCE + GREATEST_RATIO * origin.borrow().bytes)
        {
            true => Err(io::Error::other(format!(
                "it unpacks to over {GREATEST_RATIO} times its size, like a decompression bomb"
            ))),
            false => Ok(count),
        }
    }
}

fn require_digest(tally: &RefCell<Tally>, expected: &str) -> Result<()> {
    let found =
        format!("sha256:{}", hex::encode(tally.borrow_mut().sum.take().unwrap_or_default().finalize()));
    ensure!(found == expected, "it is damaged or cut short: its digest is {found}, and not {expected}");
    Ok(())
}

pub(super) fn apply(digest: Option<&str>, diff_id: &str) -> Result<()> {
    let digest = digest.filter(|digest| *digest != diff_id);
    let tally = |is_summed: bool| Rc::new(RefCell::new(Tally { bytes: 0, sum: is_summed.then(Sha256::new) }));
    let (outer, inner) = (tally(digest.is_some()), tally(true));
    let input = || Metered { inner: io::stdin(), tally: outer.clone(), origin: None };
    let mut compressed = BufReader::with_capacity(BUFFER, input());
    let mut plain: Box<dyn Read> = Box::new(io::empty());
    // Some builders write a layer that changes nothing as no bytes at all.
    if !compressed.fill_buf()?.is_empty() {
        plain = niffler::get_reader(Box::new(compressed)).context("it is no tar")?.0;
    }
    let plain = Metered { inner: plain, tally: inner.clone(), origin: Some(outer.clone()) };
    let mut archive = Archive::new(BufReader::with_capacity(BUFFER, plain));
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(true);
    let mut layer = Layer::default();
    archive.entries()?.try_for_each(|entry| layer.add(&mut entry.context("it is damaged or cut short")?))?;
    layer.members.finish()?;
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    io::copy(&mut input(), &mut io::sink())?;
    digest.map_or(Ok(()), |digest| require_digest(&outer, digest))?;
    require_digest(&inner, diff_id)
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
