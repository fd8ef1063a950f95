//! A keep-awake hold taken from inside: the time at which it ends, in a file that any user may write.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};

use hibernal_protocol::{Failure, Reply};

const FILE: &str = "/dev/.hibernal/hold";
const LONGEST_MS: u128 = 24 * 3600 * 1000;

pub(crate) fn prepare() -> io::Result<()> {
    File::create(FILE)?.set_permissions(fs::Permissions::from_mode(0o666))
}

/// In milliseconds since 1970.
pub(crate) fn until() -> Option<i64> {
    // The sandbox's root can put anything there, and the guest must not wait for it.
    let file =
        File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(FILE).ok()?;
    io::read_to_string(file.take(32)).ok()?.parse().ok()
}

pub(crate) fn command(duration: &str) -> Reply<()> {
    let duration = humantime::parse_duration(duration).ok();
    let millis = duration
        .map(|duration| duration.as_millis())
        .filter(|millis| *millis <= LONGEST_MS)
        .ok_or_else(crate::inside::usage)?;
    fs::write(FILE, (crate::now_ms() + millis as i64).to_string())
        .map_err(|error| Failure::io(format_args!("write {FILE}"), error))
}
