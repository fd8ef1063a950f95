//! A file as the content of a tar member: without its holes, in GNU's sparse form, and with its checksum.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use sha2::{Digest, Sha256};
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

/// A smaller hole is written as zeros, so that few files need a form that not every tar reads.
const LEAST_HOLE: u64 = 1 << 20;

pub(crate) struct Sparse {
    file: File,
    size: u64,
    /// The part of the map for which the header has no room. It comes before the data.
    map: VecDeque<u8>,
    regions: VecDeque<Range<u64>>,
    sum: Sha256,
    summed: u64,
}

/// The last one ends where the file does, even if that leaves it empty.
fn regions(file: &File, size: u64) -> io::Result<VecDeque<Range<u64>>> {
    let mut regions = VecDeque::new();
    let mut current = 0..0;
    while current.end < size {
        let next = match seek(file, SeekFrom::Data(current.end)) {
            Err(Errno::NXIO) => size..size,
            start => start?..seek(file, SeekFrom::Hole(start?))?,
        };
        match next.start - current.end < LEAST_HOLE {
            true => current.end = next.end,
            false => regions.push_back(std::mem::replace(&mut current, next)),
        }
    }
    regions.push_back(current);
    Ok(regions)
}

impl Sparse {
    /// Gives the header its size, and its map if the file has holes.
    pub(crate) fn new(file: File, size: u64, header: &mut Header) -> io::Result<Self> {
        let (regions, mut map) = (regions(&file, size)?, VecDeque::new());
        header.set_size(regions.iter().map(|region| region.end - region.start).sum());
        if let Some(gnu) = header.as_gnu_mut().filter(|_| regions.len() > 1) {
            let mut rest = regions.iter();
            let mut fill = |places: &mut [GnuSparseHeader]| {
                for (place, region) in places.iter_mut().zip(&mut rest) {
                    place.set_offset(region.start);
                    place.set_length(region.end - region.start);
                }
                rest.len() > 0
            };
            let mut has_more = fill(&mut gnu.sparse);
            gnu.set_is_extended(has_more);
            gnu.set_real_size(size);
            while has_more {
                let mut block = GnuExtSparseHeader::new();
                has_more = fill(&mut block.sparse);
                block.set_is_extended(has_more);
                map.extend(block.as_bytes());
            }
            header.set_entry_type(EntryType::GNUSparse);
        }
        Ok(Self { file, size, map, regions, sum: Sha256::new(), summed: 0 })
    }

    /// Before anything is read.
    pub(crate) fn holes(&self) -> u64 {
        self.size - self.regions.iter().map(|region| region.end - region.start).sum::<u64>()
    }

    /// The SHA-256 of the whole file, once it has been read.
    pub(crate) fn checksum(self) -> String {
        hex::encode(self.sum.finalize())
    }
}

impl Read for Sparse {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.map.is_empty() {
            return self.map.read(buffer);
        }
        while let Some(region) = self.regions.front_mut() {
            for at in (self.summed..region.start).step_by(4096) {
                self.sum.update(&[0; 4096][..(region.start - at).min(4096) as usize]);
            }
            let count = (region.end - region.start).min(buffer.len() as u64);
            let part = &mut buffer[..count as usize];
            self.file.read_exact_at(part, region.start)?;
            self.sum.update(&*part);
            region.start += count;
            self.summed = region.start;
            if region.is_empty() {
                self.regions.pop_front();
            }
            if count > 0 || buffer.is_empty() {
                return Ok(count as usize);
            }
        }
        Ok(0)
    }
}
