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
    let mut plain = inner.on(plain, Some(&outer));
    unpack(&mut plain)?;
    io::copy(&mut plain, &mut io::sink())?;
    io::copy(&mut input(), &mut io::sink())?;
    digest.map_or(Ok(()), |digest| outer.require_digest(digest))?;
    inner.require_digest(diff_id)
}

fn unpack(tar: impl Read) -> Result<()> {
    let (mut archive, mut layer) = (Archive::new(tar), Layer::default());
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(true);
    archive.entries()?.try_for_each(|entry| layer.add(&mut entry.context("it is damaged or cut short")?))?;
    layer.members.finish()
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

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileTypeExt, MetadataExt};

    use hibernal_fuzz::Unstructured;
    use rustix::mount::MountAttrFlags;
    use rustix::thread::UnshareFlags;
    use tar::{Builder, Header};

    use super::*;
    use crate::container::{ID_COUNT, mounts};

    fn name(script: &mut Unstructured, field: &mut [u8]) -> hibernal_fuzz::Result<()> {
        let parts = ["a", "a", "a", "b", "b", ".", "..", "", ".wh.a", ".wh.b", ".wh..wh..opq", ".wh.."];
        let chosen = (0..script.int_in_range(1..=3)?).map(|_| script.choose(&parts).copied());
        let name = chosen.collect::<hibernal_fuzz::Result<Vec<_>>>()?.join("/");
        field[..name.len()].copy_from_slice(name.as_bytes());
        Ok(())
    }

    /// Its members have few names, so that they meet.
    fn forge(script: &mut Unstructured) -> hibernal_fuzz::Result<Vec<u8>> {
        let mut tar = Builder::new(Vec::new());
        for _ in 0..script.int_in_range(1..=5)? {
            let (mut header, kind) = (Header::new_gnu(), *script.choose(b"00055522213467gxLKS")?);
            let data: &[u8] = if b"xLKS".contains(&kind) { script.arbitrary()? } else { &[] };
            name(script, &mut header.as_old_mut().name)?;
            name(script, &mut header.as_old_mut().linkname)?;
            header.as_old_mut().linkflag = [kind];
            header.set_mode(script.int_in_range(0..=0o7777)?);
            header.set_uid(*script.choose(&[0, 0, 0, 0, 1000, u64::from(ID_COUNT)])?);
            header.set_gid(0);
            header.set_mtime(0);
            header.set_size(data.len() as u64);
            while script.arbitrary::<u8>()? > 240 {
                header.as_mut_bytes()[script.choose_index(512)?] = script.arbitrary()?;
            }
            header.set_cksum();
            if script.arbitrary::<u8>()? > 240 {
                let keys = [
                    "path",
                    "linkpath",
                    "uid",
                    "gid",
                    "size",
                    "SCHILY.xattr.user.a",
                    "LIBARCHIVE.xattr.user.a",
                ];
                let values = [&b"a"[..], b"../b", b"4294967296", b"65536", script.arbitrary()?];
                tar.append_pax_extensions([(*script.choose(&keys)?, *script.choose(&values)?)]).unwrap();
            }
            tar.append(&header, data).unwrap();
        }
        Ok(tar.into_inner().unwrap())
    }

    /// From here on, this thread sees only an empty filesystem.
    fn confine() {
        let root = mounts::filesystem("tmpfs", &[("size", "16m")], MountAttrFlags::empty()).unwrap();
        // SAFETY: only unsharing the descriptor table could invalidate anything.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }.unwrap();
        rustix::process::fchdir(root).and_then(|()| rustix::process::chroot(".")).unwrap();
    }

    fn inspect(path: &Path) {
        let found = path.symlink_metadata().unwrap();
        assert!(!found.file_type().is_char_device() && !found.file_type().is_block_device(), "{path:?}");
        assert!(found.uid().max(found.gid()) < ID_COUNT, "{path:?} has an owner that no sandbox has");
        if found.is_dir() {
            fs::read_dir(path).unwrap().for_each(|entry| inspect(&entry.unwrap().path()));
        }
    }

    #[test]
    #[ignore = "it needs root, which \"make fuzz\" has"]
    fn fuzz_layers() {
        hibernal_fuzz::check(&[], |input| {
            let mut script = Unstructured::new(input);
            let layers = [(); 2].map(|()| forge(&mut script).unwrap_or_default());
            let apply = move || {
                confine();
                if layers.iter().all(|layer| unpack(&layer[..]).is_ok()) {
                    inspect(Path::new("/"));
                }
            };
            std::thread::spawn(apply).join().unwrap();
        });
    }
}
