//! A CRIU plugin that changes CRIU's effective uid to `HIBERNAL_OWNER`, keeping its capabilities.
//!
//! A user namespace belongs to the effective uid that made it, and CRIU starts only as root. Without this,
//! all restored sandboxes would share root's allowance of inotify instances and pending signals. Being the
//! owner also lets CRIU read a sandbox's rlimits on a host whose root lacks CAP_SYS_RESOURCE.

use std::ffi::{c_char, c_int, c_uint, c_ulong};

/// CRIU's `cr_plugin_desc_t` in version 0.2.0, up to the hooks, of which this has none.
#[repr(C)]
#[derive(Debug)]
pub struct Descriptor {
    name: &'static c_char,
    init: extern "C" fn(stage: c_int) -> c_int,
    exit: extern "C" fn(stage: c_int, result: c_int),
    version: c_uint,
    hooks: c_uint,
}

#[unsafe(no_mangle)]
pub static CR_PLUGIN_DESC: Descriptor = Descriptor {
    // SAFETY: the literal is static and not empty.
    name: unsafe { &*c"hibernal".as_ptr() },
    init,
    exit,
    version: 2 << 8,
    hooks: 0,
};

extern "C" fn init(_: c_int) -> c_int {
    let Some(owner) = std::env::var("HIBERNAL_OWNER").ok().and_then(|owner| owner.parse().ok()) else {
        return -1;
    };
    // CRIU forks its helpers, which need to be root, but clones the sandbox's first process.
    // SAFETY: the handler lasts as long as this library, and glibc removes it with that.
    let registered = unsafe { libc::pthread_atfork(None, None, Some(become_root)) } == 0;
    if registered && control(libc::PR_SET_SECUREBITS, libc::SECBIT_NO_SETUID_FIXUP) && act_as(owner) {
        0
    } else {
        -1
    }
}

extern "C" fn exit(_: c_int, _: c_int) {}

extern "C" fn become_root() {
    // Inside the sandbox's namespace, root is its root, which is what CRIU runs as there anyway.
    act_as(0);
}

fn act_as(user: libc::uid_t) -> bool {
    // SAFETY: it takes no pointer.
    let changed = unsafe { libc::seteuid(user) } == 0;
    // A change of uid would otherwise shut the process out of its own files in /proc.
    changed && control(libc::PR_SET_DUMPABLE, 1)
}

fn control(option: c_int, value: c_int) -> bool {
    // SAFETY: the options used here take one number.
    unsafe { libc::prctl(option, value as c_ulong) == 0 }
}
