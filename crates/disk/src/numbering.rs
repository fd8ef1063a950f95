//! Numbers for files that stay the same when a disk moves to another pool.
//!
//! A file's number is that of its inode, unless the disk was filled from elsewhere. Then it has a table, which its
//! copies inherit: a word that is added to the inodes made later, and a word for each inode from the top directory on.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::btrfs::array;

const FILE: &str = "numbers";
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
    pub(crate) fn write(subvolume: &Path, numbers: &[u64]) -> io::Result<()> {
        let mut table = BufWriter::new(File::create_new(subvolume.join(FILE))?);
        numbers
            .iter()
            .max()
            .into_iter()
            .chain(numbers)
            .try_for_each(|word| table.write_all(&word.to_le_bytes()))?;
        table.flush()
    }

    pub fn of(&mut self, inode: u64) -> io::Result<u64> {
        match self.word(inode.wrapping_sub(self.top).saturating_add(1))? {
            0 => Ok(inode + self.word(0)?),
            number => Ok(number),
        }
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
