//! The file from which a program inside learns how the sandbox last started.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;

const FILE: &str = "/dev/.hibernal/status.json";
const DRAFT: &str = "/dev/.hibernal/status.draft";

/// It opens nothing that exists, since the sandbox's root may have put a FIFO there.
pub(crate) fn write(text: &str) -> io::Result<()> {
    drop(fs::remove_file(DRAFT));
    let mut draft = File::create_new(DRAFT)?;
    draft.set_permissions(fs::Permissions::from_mode(0o644))?;
    draft.write_all(text.as_bytes()).and_then(|()| fs::rename(DRAFT, FILE))
}
