//! From a subvolume to a tree, with work that follows what has changed since an earlier tree.

mod data;
mod reach;

use std::collections::{BTreeSet, HashMap};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use hibernal_disk::{Files, Inode, Kind, Numbering, Owners, Version, carry_xattr};
use serde::{Deserialize, Serialize};

use self::data::{Batch, Change, Content};
use self::reach::Touched;
use crate::attributes::Attributes;
use crate::tree::{Cursor, Editor, Entry, Key, Part, Value};
use crate::window::{Window, blocking};
use crate::{Result, Tree, Writer};

/// A tree, and the state of the subvolume that it shows. It is a base for that subvolume and its later copies.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saved {
    pub tree: Tree,
    pub version: Version,
    /// The inodes of the directories from which something was left out.
    pub partial: BTreeSet<u64>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Scope<'a> {
    pub leave_out: &'a [PathBuf],
    /// Compares every file with the base, and not only those that btrfs says have changed.
    pub thorough: bool,
}

struct Scan<'a> {
    writer: &'a mut Writer,
    files: &'a Arc<Files>,
    owners: Owners,
    numbering: Numbering,
    is_thorough: bool,
    /// Directories, and names in them.
    left_out: BTreeSet<(u64, &'a [u8])>,
    old: Cursor,
    editor: Editor,
    bytes: u64,
    batch: Batch,
    batches: Window<Vec<(Key, Change)>>,
}

impl Writer {
    /// Nothing may be writing to `files`. The commit that holds `base` must be the subject's newest, or borrowed.
    pub fn add_tree(&mut self, files: &Arc<Files>, base: Option<&Saved>, scope: Scope<'_>) -> Result<Saved> {
        tokio::task::block_in_place(|| {
            let located = scope.leave_out.iter().filter_map(|path| files.locate(path).transpose());
            let left_out = located.map(|found| found.map(|(parent, name)| (parent, name.as_bytes())));
            let left_out: BTreeSet<_> = left_out.collect::<std::io::Result<_>>()?;
            let (version, partial) = (files.version()?, left_out.iter().map(|(parent, _)| *parent).collect());
            let is_thorough = scope.thorough || base.is_some_and(|base| base.version > version);
            let mut changed = match base {
                Some(_) if is_thorough => files.changed_since(0)?,
                Some(base) if base.version < version => files.changed_since(base.version)?,
                _ => Vec::new(),
            };
            // What is left out of a directory can change while the directory does not.
            changed.extend(base.iter().flat_map(|base| base.partial.union(&partial)));
            changed.sort_unstable();
            changed.dedup();
            if let Some(base) = base.filter(|_| changed.is_empty()) {
                return Ok(Saved { version, ..base.clone() });
            }
            let root = base.map(|base| base.tree.root);
            let scan = Scan {
                owners: if files.kind() == Kind::Image { Owners::SERVER } else { self.store.0.owners },
                numbering: files.numbering()?,
                is_thorough,
                old: Cursor::new(root),
                editor: Editor::new(root),
                bytes: base.map_or(0, |base| base.tree.bytes),
                batch: Batch::default(),
                batches: Window::new(&self.store.0.batches, &self.cancelled),
                writer: self,
                files,
                left_out,
            };
            Ok(Saved { tree: scan.run(changed)?, version, partial })
        })
    }
}

impl Scan<'_> {
    fn run(mut self, changed: Vec<u64>) -> Result<Tree> {
        for (file, Touched { inode, links }) in self.touched(changed)? {
            match (inode, links) {
                (_, ..=0) => self.replace(file, [].into_iter(), None)?,
                (Some(inode), links) => self.update(file, inode.get(), links as u32)?,
                (None, links) => self.recount(file, links as u32)?,
            }
        }
        let last = std::mem::take(&mut self.batch);
        let last = last.read(self.files, &self.writer.dedup);
        while let Some(changes) = self.batches.pop()? {
            self.apply(changes)?;
        }
        self.apply(last?)?;
        let (top, bytes) = (self.numbering.of(self.files.top())?, self.bytes);
        Ok(Tree { root: self.editor.finish(self.writer)?.context("the tree has lost its top")?, top, bytes })
    }

    /// Without the names that are left out.
    fn inode(&self, number: u64) -> Result<Inode> {
        let mut inode = self.files.inode(number)?;
        inode.names.retain(|(name, _)| !self.left_out.contains(&(number, name)));
        Ok(inode)
    }

    fn old_attributes(&mut self, file: u64) -> Result<Option<Attributes>> {
        Ok(match self.old.seek(self.writer, &Key::first_of(file), false)? {
            Some((_, Value::Attributes(attributes))) => Some(attributes),
            _ => None,
        })
    }

    /// For a file that has not changed itself, but has gained or lost a name.
    fn recount(&mut self, file: u64, links: u32) -> Result<()> {
        let old = self.old_attributes(file)?.context("a name in the earlier save leads to no file")?;
        self.set(Key::first_of(file), Some(Value::Attributes(Attributes { links, ..old })))
    }

    fn update(&mut self, file: u64, number: u64, links: u32) -> Result<()> {
        let (inode, owners) = (self.inode(number)?, self.owners);
        let attributes = (Part::Attributes, Value::Attributes(Attributes::of(&inode, links, owners)));
        let xattrs = inode.xattrs.into_iter().filter_map(|(name, value)| {
            let value = carry_xattr(&name, &value, |id| owners.inside(id))?;
            Some((Part::Xattr(name), Value::Xattr(value)))
        });
        let mut names = inode.names;
        for (_, child) in &mut names {
            *child = self.numbering.of(*child)?;
        }
        let names = names.into_iter().map(|(name, child)| (Part::Name(name), Value::Name(child)));
        let entries = [attributes].into_iter().chain(xattrs).chain(names);
        let filled_in = self.numbering.filled_in(number)?.filter(|_| !self.is_thorough);
        let content =
            Content { file, inode: number, extents: inode.extents, filled_in, known: HashMap::new() };
        self.replace(file, entries.map(|(part, value)| (Key { file, part }, value)), Some(content))
    }

    /// Gives a file these entries and this content, in place of all that it had.
    fn replace(
        &mut self,
        file: u64,
        entries: impl Iterator<Item = Entry>,
        content: Option<Content>,
    ) -> Result<()> {
        let (mut entries, mut chunks) = (entries.peekable(), Vec::new());
        let mut next = self.old.seek(self.writer, &Key::first_of(file), false)?;
        while let Some((key, old)) = next {
            next = self.old.seek(self.writer, &key, true)?;
            while let Some((earlier, value)) = entries.next_if(|(new, _)| *new < key) {
                self.set(earlier, Some(value))?;
            }
            match (&key.part, entries.next_if(|(new, _)| *new == key).map(|(_, value)| value), old) {
                (Part::Data(offset), _, Value::Data { blob, stamp }) if content.is_some() => {
                    chunks.push((*offset, blob, stamp))
                }
                (_, Some(new), old) if new == old => {}
                (_, new, _) => self.set(key, new)?,
            }
        }
        entries.try_for_each(|(key, value)| self.set(key, Some(value)))?;
        content.map_or(Ok(()), |content| self.update_data(content, chunks))
    }

    fn set(&mut self, key: Key, value: Option<Value>) -> Result<()> {
        self.batch.set(key, value);
        self.send_if_full()
    }

    fn send_if_full(&mut self) -> Result<()> {
        if !self.batch.is_full() {
            return Ok(());
        }
        let (batch, files, dedup) =
            (std::mem::take(&mut self.batch), self.files.clone(), self.writer.dedup.clone());
        let finished = self.batches.push(blocking(move || batch.read(&files, &dedup)))?;
        self.apply(finished.unwrap_or_default())
    }

    fn apply(&mut self, changes: Vec<(Key, Change)>) -> Result<()> {
        let size = |value: &Option<Value>| {
            value.as_ref().and_then(Value::blob).map_or(0, |blob| u64::from(blob.size))
        };
        for (key, change) in changes {
            let value = match change {
                Change::Set(value) => value,
                Change::Upload(packed, stamp) => Some(Value::Data { blob: self.writer.add(packed)?, stamp }),
            };
            self.bytes += size(&value);
            self.bytes = self.bytes.saturating_sub(size(&self.editor.set(self.writer, key, value)?));
        }
        Ok(())
    }
}
