//! Small files that people write.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hibernal_engine::model::Size;

const MAX_FILE: Size = Size::mib(1);

pub(crate) fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE.0 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE.0, "the file is larger than {MAX_FILE}");
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.context("the file is not UTF-8; save it in that encoding")
}
