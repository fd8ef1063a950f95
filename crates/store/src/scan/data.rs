//! The data of regular files: finding the chunks that still hold, and reading the rest in batches.

use std::collections::HashMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use fastcdc::v2020::FastCDC;
use hibernal_disk::{Extent, Files, Version};
use rustix::fs::{Advice, OFlags};

use super::Scan;
use crate::blob::{Compressor, Hash, Packed};
use crate::tree::{Key, Part, Value};
use crate::writer::Dedup;
use crate::{Blob, Result};

/// The most that is read at once. No chunk crosses a multiple of it.
const SEGMENT: u64 = 4 << 20;
const MOST_READS: usize = 128;
const MOST_CHANGES: usize = 4096;
/// The least, usual and greatest size of a chunk.
const COARSE: [usize; 3] = [64 << 10, 256 << 10, 512 << 10];
/// For a small part of a file that has changed, and so is likely to again: a log's end, or a database's pages.
const FINE: [usize; 3] = [8 << 10, 32 << 10, 64 << 10];

pub(super) struct Content {
    pub(super) file: u64,
    pub(super) inode: u64,
    pub(super) extents: Vec<Extent>,
    /// Set for a file that a restore made, whose stamps are another pool's.
    pub(super) filled_in: Option<Version>,
    /// Old chunks that have to be read again, and may turn out the same.
    pub(super) known: HashMap<Hash, Blob>,
}

pub(super) enum Change {
    Set(Option<Value>),
    Upload(Packed, [u8; 8]),
}

struct Read {
    content: Arc<Content>,
    range: Range<u64>,
    sizes: [usize; 3],
}

/// Changes to a run of keys, some of which are still to be read from the disk.
#[derive(Default)]
pub(super) struct Batch {
    changes: Vec<(Key, Change)>,
    reads: Vec<Read>,
    bytes: u64,
}

impl Content {
    fn extents_in(&self, range: Range<u64>) -> impl Iterator<Item = &Extent> {
        let extents = &self.extents[self.extents.partition_point(|extent| extent.end <= range.start)..];
        extents.iter().take_while(move |extent| extent.start < range.end)
    }

    /// This rests on a sandbox having no way to move old blocks about, as a reflink would.
    fn is_as_restored(&self, range: Range<u64>) -> bool {
        let old = self.extents_in(range.clone()).filter(|extent| Some(extent.source[1]) <= self.filled_in);
        let covered: u64 = old.map(|extent| extent.end.min(range.end) - extent.start.max(range.start)).sum();
        covered == range.end - range.start
    }

    /// The same for as long as the same bytes lie in that range.
    fn stamp(&self, files: &Files, range: Range<u64>) -> [u8; 8] {
        let mut hasher = blake3::Hasher::new();
        hasher.update(files.filesystem().as_bytes());
        for extent in self.extents_in(range.clone()) {
            let (start, end) = (extent.start.max(range.start), extent.end.min(range.end));
            let facts = [
                start,
                end,
                extent.source[0],
                extent.source[1],
                extent.offset_in_source + start - extent.start,
            ];
            hasher.update(facts.map(u64::to_le_bytes).as_flattened());
        }
        let mut stamp = [0; 8];
        hasher.finalize_xof().fill(&mut stamp);
        stamp
    }

    /// The ranges that hold data and that `kept` does not cover, none across a segment's edge.
    fn ranges_to_read(&self, kept: &[Range<u64>]) -> Vec<Range<u64>> {
        let (mut ranges, mut kept) = (Vec::<Range<u64>>::new(), kept.iter().peekable());
        for &Extent { mut start, end, .. } in &self.extents {
            while start < end {
                while kept.next_if(|kept| kept.end <= start).is_some() {}
                let limit = match kept.peek() {
                    Some(kept) if kept.start <= start => {
                        start = kept.end;
                        continue;
                    }
                    next => next.map_or(end, |kept| kept.start.min(end)),
                };
                let stop = limit.min((start / SEGMENT + 1) * SEGMENT);
                match ranges.last_mut() {
                    Some(last) if last.end == start && start % SEGMENT != 0 => last.end = stop,
                    _ => ranges.push(start..stop),
                }
                start = stop;
            }
        }
        ranges
    }
}

impl Scan<'_> {
    /// `chunks` are the file's old ones, each with its offset and stamp.
    pub(super) fn update_data(
        &mut self,
        mut content: Content,
        chunks: Vec<(u64, Blob, [u8; 8])>,
    ) -> Result<()> {
        let (mut kept, mut dropped) = (Vec::new(), Vec::new());
        for (offset, blob, stamp) in chunks {
            let range = offset..offset.saturating_add(blob.size.into());
            if content.is_as_restored(range.clone()) || content.stamp(self.files, range.clone()) == stamp {
                kept.push(range);
            } else {
                content.known.insert(blob.hash, blob);
                dropped.push(offset);
            }
        }
        let (content, mut dropped) = (Arc::new(content), dropped.into_iter().peekable());
        let key = |offset| Key { file: content.file, part: Part::Data(offset) };
        for range in content.ranges_to_read(&kept) {
            // In the same batch as the read, whose new keys come among them.
            while let Some(offset) = dropped.next_if(|offset| *offset < range.end) {
                self.batch.set(key(offset), None);
            }
            let length = range.end - range.start;
            let sizes = if !kept.is_empty() && length <= 2 * COARSE[2] as u64 { FINE } else { COARSE };
            self.batch.bytes += length;
            self.batch.reads.push(Read { content: content.clone(), range, sizes });
            self.send_if_full()?;
        }
        dropped.try_for_each(|offset| self.set(key(offset), None))
    }
}

impl Batch {
    pub(super) fn set(&mut self, key: Key, value: Option<Value>) {
        self.changes.push((key, Change::Set(value)));
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= SEGMENT || self.reads.len() >= MOST_READS || self.changes.len() >= MOST_CHANGES
    }

    /// Returns the changes in order, one for each key. Blocks.
    pub(super) fn read(self, files: &Files, dedup: &Dedup) -> Result<Vec<(Key, Change)>> {
        // A snapshot has no pages in the cache, so the disk is asked for everything before anything is waited for.
        let request = |Read { content, range, .. }: &Read| {
            let file = files.open(content.inode, OFlags::RDONLY | OFlags::NOATIME)?;
            rustix::fs::fadvise(&file, 0, None, Advice::Random)?;
            rustix::fs::fadvise(
                &file,
                range.start,
                (range.end - range.start).try_into().ok(),
                Advice::WillNeed,
            )?;
            Ok(file)
        };
        let opened = self.reads.iter().map(request).collect::<Result<Vec<_>>>()?;
        let (mut changes, mut compressor, mut data) = (Vec::new(), Compressor::new()?, Vec::new());
        for (Read { content, range, sizes: [least, usual, most] }, file) in self.reads.into_iter().zip(opened)
        {
            data.resize((range.end - range.start) as usize, 0);
            file.read_exact_at(&mut data, range.start)?;
            // Nothing reads a capture twice, so its pages would only push others out of the cache.
            if files.is_capture() {
                rustix::fs::fadvise(
                    &file,
                    range.start,
                    (range.end - range.start).try_into().ok(),
                    Advice::DontNeed,
                )?;
            }
            for chunk in FastCDC::new(&data, least, usual, most) {
                let (bytes, start) =
                    (&data[chunk.offset..][..chunk.length], range.start + chunk.offset as u64);
                let (hash, stamp) =
                    (Hash::of(bytes), content.stamp(files, start..start + chunk.length as u64));
                let change = match content.known.get(&hash).copied().or_else(|| dedup.find(&hash)) {
                    Some(blob) => Change::Set(Some(Value::Data { blob, stamp })),
                    None => Change::Upload(compressor.pack(hash, bytes)?, stamp),
                };
                changes.push((Key { file: content.file, part: Part::Data(start) }, change));
            }
        }
        // The sort is stable, so a new chunk wins over the deletion of an old one at the same offset.
        changes.extend(self.changes);
        changes.sort_by(|one, other| one.0.cmp(&other.0));
        changes.dedup_by(|later, first| later.0 == first.0);
        Ok(changes)
    }
}
