//! Numbers for files that stay the same when a disk moves to another pool.
//!
//! A file's number is that of its inode, unless the disk was filled from elsewhere. Then it has a table of words,
//! which its copies inherit: the disk's version once it was filled, what is added to the inodes made later, and a
//! number for each inode from the top directory on.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::Version;
use crate::btrfs::array;

const FILE: &str = "numbers";
const HEAD: u64 = 2;
const PAGE: u64 = 4096;

#[derive(Debug)]
pub struct Numbering {
    table: Option<(File, u64)>,
    top: u64,
    pages: HashMap<u64, Vec<u8>>,
}

impl Numbering {
    pub(crate) fn open(subvolume: &Path, top: u64) -> io::Result<Self> {
        let table = match File::open(subvolume.join(FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            file => Some(file.and_then(|file| file.metadata().map(|facts| (file, facts.len())))?),
        };
        Ok(Self { table, top, pages: HashMap::new() })
    }

    /// Zero stands for an inode that has no number from elsewhere.
    pub(crate) fn write(subvolume: &Path, filled_in: Version, numbers: &[u64]) -> io::Result<()> {
        let mut table = BufWriter::new(File::create_new(subvolume.join(FILE))?);
        let head: [_; HEAD as usize] = [filled_in, numbers.iter().copied().max().unwrap_or_default()];
        head.iter().chain(numbers).try_for_each(|word| table.write_all(&word.to_le_bytes()))?;
        table.flush()
    }

    pub fn of(&mut self, inode: u64) -> io::Result<u64> {
        match self.given(inode)? {
            0 => Ok(inode + self.word(1)?),
            number => Ok(number),
        }
    }

    /// For a file that came from elsewhere. Its data that is no newer than this is still what came.
    pub fn filled_in(&mut self, inode: u64) -> io::Result<Option<Version>> {
        (self.given(inode)? != 0).then(|| self.word(0)).transpose()
    }

    fn given(&mut self, inode: u64) -> io::Result<u64> {
        self.word(inode.wrapping_sub(self.top).saturating_add(HEAD))
    }

    fn word(&mut self, index: u64) -> io::Result<u64> {
        let Some((file, length)) = self.table.as_ref().filter(|(_, length)| index < length / 8) else {
            return Ok(0);
        };
        let start = 8 * index / PAGE * PAGE;
        let page = match self.pages.entry(start) {
            Entry::Occupied(page) => page.into_mut(),
            Entry::Vacant(place) => {
                let mut page = vec![0; PAGE.min(length - start) as usize];
                file.read_exact_at(&mut page, start)?;
                place.insert(page)
            }
        };
        Ok(u64::from_le_bytes(array(page, (8 * index - start) as usize)))
    }
}
