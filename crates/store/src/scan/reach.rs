//! Which files enter the tree, leave it or change in it.
//!
//! btrfs lists the inodes that have changed, but not those that are gone, nor whether one can be reached from the
//! top. Both follow from the names in changed directories, by counting each file's names.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use hibernal_disk::Inode;

use super::Scan;
use crate::Result;
use crate::tree::{Key, Part, Value};

#[derive(Clone, Copy)]
pub(super) struct Touched {
    /// Absent for a file that is as the old tree has it.
    pub(super) inode: Option<NonZeroU64>,
    /// With none, the file leaves the tree.
    pub(super) links: i64,
}

impl Scan<'_> {
    /// By the files' numbers.
    pub(super) fn touched(&mut self, changed: Vec<u64>) -> Result<BTreeMap<u64, Touched>> {
        let (mut touched, mut unlisted) = (BTreeMap::new(), Vec::new());
        for inode in changed {
            let file = self.numbering.of(inode)?;
            // A new file comes in by its name, if it has one. The top directory needs none.
            if let Some(old) = self.old_attributes(file)? {
                touched.insert(file, Touched { inode: NonZeroU64::new(inode), links: old.links.into() });
                unlisted.push((file, inode));
            }
        }
        let (top, inode) = (self.numbering.of(self.files.top())?, self.files.top());
        if self.old_attributes(top)?.is_none() {
            touched.insert(top, Touched { inode: NonZeroU64::new(inode), links: 1 });
            unlisted.push((top, inode));
        }

        let mut unnamed = Vec::new();
        while let Some((file, inode)) = unlisted.pop() {
            let (mut before, mut after) = (self.old_children(file)?, self.children(inode)?);
            before.sort_unstable();
            after.sort_unstable();
            let mut before = before.into_iter().peekable();
            for (child, inode, is_directory) in after {
                unnamed.extend(std::iter::from_fn(|| before.next_if(|old| *old < child)));
                if before.next_if_eq(&child).is_none()
                    && self.count(&mut touched, child, 1)? == Count::Unknown
                {
                    touched.insert(child, Touched { inode: NonZeroU64::new(inode), links: 1 });
                    unlisted.extend(is_directory.then_some((child, inode)));
                }
            }
            unnamed.extend(before);
        }
        // Only now that every new name is counted does a count of zero mean that the file is gone.
        while let Some(file) = unnamed.pop() {
            match self.count(&mut touched, file, -1)? {
                Count::Zero(Some(inode)) => {
                    unnamed.extend(self.children(inode.get())?.into_iter().map(|child| child.0))
                }
                Count::Zero(None) => unnamed.extend(self.old_children(file)?),
                Count::Unknown | Count::Some => {}
            }
        }
        Ok(touched)
    }

    fn count(&mut self, touched: &mut BTreeMap<u64, Touched>, file: u64, change: i64) -> Result<Count> {
        let known = match touched.get(&file) {
            Some(known) => Some(*known),
            None => self.old_attributes(file)?.map(|old| Touched { inode: None, links: old.links.into() }),
        };
        let Some(Touched { inode, links }) = known else { return Ok(Count::Unknown) };
        touched.insert(file, Touched { inode, links: links + change });
        Ok(if links + change == 0 { Count::Zero(inode) } else { Count::Some })
    }

    /// The number and inode for each name, and whether that is a directory. Anything but a directory has none.
    fn children(&mut self, inode: u64) -> Result<Vec<(u64, u64, bool)>> {
        if self.writer.cancelled.is_cancelled() {
            return Err(crate::Error::Cancelled);
        }
        let Inode { names, subdirectories, .. } = self.files.entries(inode)?;
        let names = names.into_iter().filter(|(name, _)| !self.left_out.contains(&(inode, name)));
        names
            .map(|(_, child)| Ok((self.numbering.of(child)?, child, subdirectories.contains(&child))))
            .collect()
    }

    fn old_children(&mut self, file: u64) -> Result<Vec<u64>> {
        let (mut last, mut children) = (Key { file, part: Part::Name(Vec::new()) }, Vec::new());
        while let Some((key, Value::Name(child))) = self.old.seek(self.writer, &last, true)? {
            children.push(child);
            last = key;
        }
        Ok(children)
    }
}

/// How many names a file has after a change.
#[derive(PartialEq)]
enum Count {
    /// It is in neither tree so far.
    Unknown,
    /// With its inode, if it has changed.
    Zero(Option<NonZeroU64>),
    Some,
}
