//! A keep-awake hold taken from inside: the time at which it ends, in a file that any user may write.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};

const FILE: &str = "/dev/.hibernal/hold";
const LONGEST_MS: u128 = 24 * 3600 * 1000;
const USAGE: &str = "usage: hibernal keep-awake DURATION    (such as 10min; at most 24h; 0s ends the hold)";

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

/// What this program does when it is run as a command.
pub(crate) fn command() -> Result<(), String> {
    let arguments: Vec<_> =
        std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned()).collect();
    let duration = match &arguments[..] {
        [verb, duration] if verb == "keep-awake" => humantime::parse_duration(duration).ok(),
        _ => None,
    };
    let millis =
        duration.map(|duration| duration.as_millis()).filter(|millis| *millis <= LONGEST_MS).ok_or(USAGE)?;
    fs::write(FILE, (crate::now_ms() + millis as i64).to_string())
        .map_err(|error| format!("cannot write {FILE}: {error}"))
}
