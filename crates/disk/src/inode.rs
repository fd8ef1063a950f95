//! All that btrfs records of one file, read from the items of its tree.

use std::collections::HashSet;

use rustix::fs::FileType;

use crate::btrfs::{Item, array};

const INODE_ITEM: u8 = 1;
const XATTR_ITEM: u8 = 24;
pub(crate) const DIR_ITEM: u8 = 84;
const DIR_INDEX: u8 = 96;
const EXTENT_DATA: u8 = 108;
const DIRECTORY: u8 = 2;
const INLINE: u8 = 0;
const REGULAR: u8 = 1;

#[derive(Debug, Default)]
pub struct Inode {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub device: u64,
    /// Seconds and nanoseconds.
    pub modified: (i64, u32),
    /// Of a symbolic link.
    pub target: Vec<u8>,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    /// A directory's entries, each with its inode.
    pub names: Vec<(Vec<u8>, u64)>,
    /// Those of them that are directories.
    pub subdirectories: HashSet<u64>,
    /// The parts of a regular file that are no holes, in order.
    pub extents: Vec<Extent>,
    changed_in: u64,
}

/// Bytes `start..end` of a file. btrfs overwrites nothing that a snapshot has seen, so bytes that have the same
/// `source` and the same place in it are the same bytes.
#[derive(Debug, Clone, Copy)]
pub struct Extent {
    pub start: u64,
    pub end: u64,
    /// An address, and the transaction that wrote there.
    pub source: [u64; 2],
    pub offset_in_source: u64,
}

fn word(data: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(array(data, at))
}

fn half(data: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(array(data, at))
}

/// Whether it has all the fields that are read here.
pub(crate) fn is_whole(&Item { kind, data, .. }: &Item<'_>) -> bool {
    match kind {
        INODE_ITEM => data.len() >= 160,
        XATTR_ITEM | DIR_ITEM => {
            entries(data).map(|(header, name, value)| header.len() + name.len() + value.len()).sum::<usize>()
                == data.len()
        }
        EXTENT_DATA => data.get(20).is_some_and(|kind| *kind == INLINE || data.len() >= 53),
        _ => true,
    }
}

/// The transaction that last changed an inode, if this is the item that tells.
pub(crate) fn changed_in(item: &Item<'_>) -> Option<u64> {
    (item.kind == INODE_ITEM).then(|| word(item.data, 8))
}

/// Those of a file's data, if this is the item that tells.
pub(crate) fn bytes_used(item: &Item<'_>) -> Option<u64> {
    (item.kind == INODE_ITEM).then(|| word(item.data, 24))
}

/// Names with the same hash share an item. Each comes with the start of its header, and its value.
fn entries(mut data: &[u8]) -> impl Iterator<Item = (&[u8], &[u8], &[u8])> {
    std::iter::from_fn(move || {
        let (header, rest) = data.split_at_checked(30)?;
        let length = |at| usize::from(u16::from_le_bytes(array(header, at)));
        let (name, rest) = rest.split_at_checked(length(27))?;
        let value;
        (value, data) = rest.split_at_checked(length(25))?;
        Some((header, name, value))
    })
}

impl Inode {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    /// False once the items that follow add nothing.
    pub(crate) fn absorb(&mut self, &Item { kind, offset, data, .. }: &Item<'_>) -> bool {
        match kind {
            INODE_ITEM => {
                (self.changed_in, self.size, self.device) = (word(data, 8), word(data, 16), word(data, 56));
                (self.uid, self.gid, self.mode) = (half(data, 44), half(data, 48), half(data, 52));
                self.modified = (word(data, 136) as i64, half(data, 144));
            }
            XATTR_ITEM => {
                self.xattrs.extend(entries(data).map(|(_, name, value)| (name.into(), value.into())))
            }
            DIR_ITEM => {
                // Anything else would be a subvolume.
                for (header, name, _) in entries(data).filter(|(header, ..)| header[8] == INODE_ITEM) {
                    self.names.push((name.into(), word(header, 0)));
                    self.subdirectories.extend((header[29] == DIRECTORY).then(|| word(header, 0)));
                }
            }
            EXTENT_DATA if self.kind() == FileType::Symlink => self.target = data[21..].into(),
            EXTENT_DATA => self.add_extent(offset, data),
            _ => {}
        }
        kind != DIR_INDEX
    }

    fn add_extent(&mut self, start: u64, data: &[u8]) {
        let (length, source, offset_in_source) = match data[20] {
            // Data inside the tree has no address, and so counts as new whenever its inode changes.
            INLINE => (word(data, 8), [0, self.changed_in], 0),
            REGULAR if word(data, 21) != 0 => {
                (word(data, 45), [word(data, 21), word(data, 0)], word(data, 37))
            }
            _ => return,
        };
        if start < self.size {
            let end = self.size.min(start.saturating_add(length));
            self.extents.push(Extent { start, end, source, offset_in_source });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn item(kind: u8, length: usize, fields: &[(usize, &[u8])]) -> Vec<u8> {
        let mut data = vec![0; length];
        fields.iter().for_each(|(at, value)| data[*at..][..value.len()].copy_from_slice(value));
        [&[0; 24][..], &u32::from(kind).to_ne_bytes(), &(length as u32).to_ne_bytes(), &data].concat()
    }

    fn read(mut found: &[u8]) -> Inode {
        let mut inode = Inode::default();
        while let Some(item) = Item::take(&mut found) {
            assert_eq!(changed_in(&item).is_some(), bytes_used(&item).is_some());
            let before = inode.extents.len();
            inode.absorb(&item);
            assert!(inode.extents[before..].iter().all(|it| it.start <= it.end && it.end <= inode.size));
        }
        inode
    }

    #[test]
    fn fuzz_btrfs_items() {
        let inode = |mode: u32| item(INODE_ITEM, 160, &[(16, &[9]), (52, &mode.to_le_bytes())]);
        let named =
            |kind| item(kind, 33, &[(8, &[INODE_ITEM]), (25, &[1, 0, 2, 0, DIRECTORY]), (30, b"abc")]);
        let (inline, regular) = (
            item(EXTENT_DATA, 24, &[(8, &[3]), (21, b"abc")]),
            item(EXTENT_DATA, 53, &[(20, &[REGULAR, 7]), (45, &[0, 16])]),
        );
        let seeds = [
            [inode(0o100644), named(XATTR_ITEM), regular].concat(),
            [inode(0o040755), named(DIR_ITEM)].concat(),
            [inode(0o120777), inline].concat(),
        ];
        let [file, directory, link] = seeds.each_ref().map(|seed| read(seed));
        assert_eq!((file.extents[0].end, &file.xattrs[0].1[..]), (9, &b"c"[..]));
        assert_eq!((&directory.names[0].0[..], &link.target[..]), (&b"ab"[..], &b"abc"[..]));
        hibernal_fuzz::check(&seeds, |input| drop(read(input)));
    }
}
