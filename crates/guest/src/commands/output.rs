//! The recent output of one command, addressed by offset.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use bytes::Bytes;
use hibernal_protocol::frame::Stream;

const CAPACITY: usize = 256 << 10;
/// What a chunk costs beyond its bytes, so that single bytes cannot make the log large.
const CHUNK_OVERHEAD: usize = 96;
/// Small writes are joined up to this size, or their overhead would take most of the capacity.
const JOINED: usize = 4096;

#[derive(Default)]
pub(super) struct Log {
    chunks: VecDeque<Chunk>,
    end: u64,
    weight: usize,
    readers: Vec<Weak<Cell<u64>>>,
}

struct Chunk {
    offset: u64,
    stream: Stream,
    data: Bytes,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.offset + self.data.len() as u64
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Next {
    Data(Stream, Bytes),
    Lost(u64),
    Nothing,
}

impl Log {
    pub(super) fn end(&self) -> u64 {
        self.end
    }

    pub(super) fn weight(&self) -> usize {
        self.weight
    }

    /// Output at and after the reader's position is kept for as long as the reader exists.
    pub(super) fn add_reader(&mut self, position: &Rc<Cell<u64>>) {
        self.readers.retain(|reader| reader.strong_count() > 0);
        self.readers.push(Rc::downgrade(position));
    }

    pub(super) fn append(&mut self, stream: Stream, data: Bytes) {
        let has_room = |last: &&mut Chunk| last.stream == stream && last.data.len() + data.len() <= JOINED;
        if let Some(last) = self.chunks.back_mut().filter(has_room) {
            last.data = [&last.data[..], &data].concat().into();
            (self.end, self.weight) = (last.end(), self.weight + data.len());
        } else if !data.is_empty() {
            self.weight += data.len() + CHUNK_OVERHEAD;
            let chunk = Chunk { offset: self.end, stream, data };
            self.end = chunk.end();
            self.chunks.push_back(chunk);
        }
    }

    pub(super) fn next(&self, position: u64) -> Next {
        match self.chunks.get(self.chunks.partition_point(|chunk| chunk.end() <= position)) {
            Some(chunk) if chunk.offset <= position => {
                Next::Data(chunk.stream, chunk.data.slice((position - chunk.offset) as usize..))
            }
            Some(chunk) => Next::Lost(chunk.offset - position),
            None if position < self.end => Next::Lost(self.end - position),
            None => Next::Nothing,
        }
    }

    /// Drops old output that every reader has had. False means that the writer has to wait.
    pub(super) fn make_room(&mut self) -> bool {
        self.shrink_to(CAPACITY)
    }

    pub(super) fn shed(&mut self) {
        self.shrink_to(0);
        self.chunks.shrink_to_fit();
    }

    /// Stops keeping output for the readers that hold the writer up, if another reader is waiting for more.
    pub(super) fn abandon_stalled_readers(&mut self) {
        if let Some(oldest) = self.chunks.front().map(Chunk::end)
            && self.positions().any(|position| position == self.end)
        {
            self.readers.retain(|reader| reader.upgrade().is_some_and(|position| position.get() >= oldest));
        }
    }

    fn shrink_to(&mut self, weight: usize) -> bool {
        let needed = self.positions().min().unwrap_or(self.end);
        while self.weight > weight
            && let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.end() <= needed)
        {
            self.weight -= chunk.data.len() + CHUNK_OVERHEAD;
        }
        self.weight <= weight
    }

    fn positions(&self) -> impl Iterator<Item = u64> {
        self.readers.iter().filter_map(Weak::upgrade).map(|position| position.get())
    }
}

/// Cuts one stream on character boundaries, for clients that decode each chunk alone.
#[derive(Default)]
pub(super) struct Characters {
    held: Vec<u8>,
    /// Nothing is held back from a stream that is not text, whose reader may be waiting for the last byte.
    binary: bool,
}

impl Characters {
    /// Returns what can be passed on now.
    pub(super) fn push(&mut self, data: &[u8]) -> Bytes {
        let mut all = [&self.flush(), data].concat();
        if !self.binary
            && let Err(error) = str::from_utf8(&all)
        {
            match error.error_len() {
                Some(_) => self.binary = true,
                None => self.held = all.split_off(error.valid_up_to()),
            }
        }
        all.into()
    }

    pub(super) fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    pub(super) fn flush(&mut self) -> Bytes {
        std::mem::take(&mut self.held).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn full_log(readers: &[&Rc<Cell<u64>>]) -> Log {
        let mut log = Log::default();
        readers.iter().for_each(|reader| log.add_reader(reader));
        (0..8).for_each(|_| log.append(Stream::Main, vec![0; CAPACITY / 4].into()));
        log
    }

    #[test]
    fn slow_reader_holds_the_writer_back_and_loses_nothing() {
        let reader = Rc::new(Cell::new(0));
        let mut log = full_log(&[&reader]);
        log.abandon_stalled_readers();
        assert!(!log.make_room());
        assert!(matches!(log.next(0), Next::Data(..)));
        drop(reader);
        assert!(log.make_room());
    }

    #[test]
    fn stalled_reader_gives_way_to_a_waiting_one_and_learns_what_it_lost() {
        let (stalled, waiting) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(2 * CAPACITY as u64)));
        let mut log = full_log(&[&stalled, &waiting]);
        log.abandon_stalled_readers();
        assert!(log.make_room());
        assert_eq!(log.next(0), Next::Lost(5 * CAPACITY as u64 / 4));
        assert_eq!(log.next(waiting.get()), Next::Nothing);
    }

    #[test]
    fn short_lines_nearly_fill_the_capacity() {
        let mut log = Log::default();
        (0..CAPACITY).for_each(|_| log.append(Stream::Main, "line\n".into()));
        assert!(log.make_room());
        let Next::Lost(lost) = log.next(0) else { panic!("nothing was dropped") };
        assert!(log.end() - lost > CAPACITY as u64 * 95 / 100);
    }

    #[test]
    fn text_is_cut_only_between_characters() {
        let text = "a€😀é".repeat(3);
        for size in 1..8 {
            let mut characters = Characters::default();
            let pieces = text.as_bytes().chunks(size).map(|piece| characters.push(piece).to_vec());
            assert_eq!(pieces.map(|piece| String::from_utf8(piece).unwrap()).collect::<String>(), text);
        }
    }

    #[test]
    fn binary_output_is_never_held() {
        let mut characters = Characters::default();
        assert_eq!(characters.push(b"\xff\xe2"), &b"\xff\xe2"[..]);
        assert_eq!(characters.push(b"\xe2"), &b"\xe2"[..]);
    }
}
