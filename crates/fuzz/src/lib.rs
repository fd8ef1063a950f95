//! A fuzz target is a test whose name starts with `fuzz_` and that calls [`check`]. An ordinary run tries the same few
//! thousand inputs each time. `make fuzz` builds it with coverage, and lets libFuzzer choose them.

use std::ffi::{CString, c_char, c_int};
use std::sync::OnceLock;
use std::{env, fs, panic};

pub use arbitrary::{Result, Unstructured};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const ROUNDS: usize = 2000;
const SCRIPT_BYTES: usize = 512;

/// Panics where what it tests does not hold.
pub type Property = fn(&[u8]);

/// `seeds` are valid inputs. A property that reads its input as a script of choices needs none.
pub fn check(seeds: &[Vec<u8>], property: Property) {
    if cfg!(fuzzing) {
        return explore(&env::var("LIBFUZZER").unwrap_or_default(), seeds, property);
    }
    seeds.iter().for_each(|seed| property(seed));
    let mut dice = StdRng::seed_from_u64(1);
    for round in 0..ROUNDS {
        let input = match seeds {
            [] => (0..SCRIPT_BYTES).map(|_| dice.random()).collect(),
            _ => mutate(seeds[round % seeds.len()].clone(), &mut dice),
        };
        assert!(panic::catch_unwind(|| property(&input)).is_ok(), "with {}", input.escape_ascii());
    }
}

fn mutate(mut input: Vec<u8>, dice: &mut StdRng) -> Vec<u8> {
    for _ in 0..dice.random_range(1..4) {
        let start = dice.random_range(..=input.len());
        let part = start..input.len().min(start + dice.random_range(1..9));
        match dice.random_range(0..5) {
            0 => input[part].fill([0, 0xff, b'9'][dice.random_range(..3usize)]),
            1 => input[part].iter_mut().take(1).for_each(|byte| *byte ^= 1 << dice.random_range(0..8)),
            2 => drop(input.drain(part)),
            3 => drop(input.splice(start..start, input[part].to_vec())),
            _ => input.insert(start, dice.random()),
        }
    }
    input
}

/// libFuzzer ends the process. As it is inline, a build that never calls it does not need that library.
#[inline]
fn explore(options: &str, seeds: &[Vec<u8>], property: Property) {
    type Callback = extern "C" fn(*const u8, usize) -> c_int;
    unsafe extern "C" {
        fn LLVMFuzzerRunDriver(count: &mut c_int, words: &mut *const *const c_char, run: Callback) -> c_int;
    }
    static PROPERTY: OnceLock<Property> = OnceLock::new();
    extern "C" fn run(data: *const u8, length: usize) -> c_int {
        // SAFETY: libFuzzer lends so many bytes for the length of the call.
        let input = unsafe { std::slice::from_raw_parts(data, length) };
        PROPERTY.wait()(input);
        0
    }

    PROPERTY.get_or_init(|| property);
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(format!("corpus/seed-{number}"), seed).expect("a directory for the corpus");
    }
    let words: Vec<_> = ["fuzz"].into_iter().chain(options.split(' ')).flat_map(CString::new).collect();
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
    // SAFETY: the pointers are to as many C strings as is said, which outlive the call.
    unsafe { LLVMFuzzerRunDriver(&mut (words.len() as c_int), &mut pointers.as_ptr(), run) };
}
