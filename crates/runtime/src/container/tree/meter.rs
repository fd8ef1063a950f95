//! Counting and summing what is read, and refusing decompression bombs.

use std::cell::RefCell;
use std::io::{self, BufReader, Read};
use std::rc::Rc;

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

/// An archive may unpack to this, and to so many times its own size besides.
const ALLOWANCE: u64 = 256 << 20;
const GREATEST_RATIO: u64 = 100;
const BUFFER: usize = 256 << 10;

#[derive(Default)]
struct Tally {
    bytes: u64,
    sum: Option<Sha256>,
}

#[derive(Clone, Default)]
pub(super) struct Meter(Rc<RefCell<Tally>>);

impl Meter {
    pub(super) fn summing() -> Self {
        Self(Rc::new(RefCell::new(Tally { bytes: 0, sum: Some(Sha256::new()) })))
    }

    /// `origin` is the meter of the compressed stream, for the one that comes out of it.
    pub(super) fn on<R: Read>(&self, inner: R, origin: Option<&Self>) -> BufReader<impl Read + use<R>> {
        BufReader::with_capacity(BUFFER, Metered { inner, meter: self.clone(), origin: origin.cloned() })
    }

    pub(super) fn require_digest(&self, expected: &str) -> Result<()> {
        let sum = self.0.borrow_mut().sum.take().unwrap_or_default().finalize();
        let found = format!("sha256:{}", hex::encode(sum));
        ensure!(found == expected, "it is damaged or cut short: its digest is {found}, and not {expected}");
        Ok(())
    }
}

struct Metered<R> {
    inner: R,
    meter: Meter,
    origin: Option<Meter>,
}

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, tally) = (self.inner.read(buffer)?, &mut *self.meter.0.borrow_mut());
        tally.bytes += count as u64;
        tally.sum.iter_mut().for_each(|sum| sum.update(&buffer[..count]));
        let most = self.origin.as_ref().map(|origin| ALLOWANCE + GREATEST_RATIO * origin.0.borrow().bytes);
        match most.is_some_and(|most| tally.bytes > most) {
            true => Err(io::Error::other(format!(
                "it unpacks to over {GREATEST_RATIO} times its size, like a decompression bomb"
            ))),
            false => Ok(count),
        }
    }
}

/// The input may also be plain. Without `is_bounded`, only a quota stops a bomb.
pub(super) fn decompress(input: impl Read + 'static, is_bounded: bool) -> Result<impl Read> {
    let outer = Meter::default();
    let (plain, _) = niffler::get_reader(Box::new(outer.on(input, None)))?;
    Ok(Meter::default().on(plain, is_bounded.then_some(&outer)))
}
