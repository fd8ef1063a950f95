//! Takes the place of two of the C library's functions, to keep a fault of gVisor's from the async runtime.
//!
//! After a restore, gVisor can report an event for a descriptor that had been taken out of its epoll set before the dump.
//! tokio's data for a descriptor is a pointer, which has been freed by then. So under gVisor the kernel gets a number
//! that is never used twice, and an event whose number is not known is dropped.

use std::cell::RefCell;
use std::collections::HashMap;

use libc::{c_int, epoll_event};

#[derive(Default)]
struct Registrations {
    count: u32,
    /// For each descriptor, what the kernel was given, and what the caller gave.
    live: HashMap<c_int, (u64, u64)>,
}

thread_local! {
    static REGISTRATIONS: RefCell<Option<Registrations>> = const { RefCell::new(None) };
}

/// Call it before anything is registered. Until then both functions only pass their calls on.
pub(super) fn drop_stale_events() {
    REGISTRATIONS.set(Some(Registrations::default()));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_ctl(
    set: c_int,
    action: c_int,
    descriptor: c_int,
    event: *mut epoll_event,
) -> c_int {
    // SAFETY: the caller passes an event, or null.
    let mut event = unsafe { event.as_ref() }.copied().unwrap_or(epoll_event { events: 0, u64: 0 });
    REGISTRATIONS.with_borrow_mut(|all| match all {
        Some(all) if action == libc::EPOLL_CTL_DEL => drop(all.live.remove(&descriptor)),
        Some(all) => {
            all.count = all.count.wrapping_add(1);
            let number = u64::from(all.count) << 32 | descriptor as u64;
            all.live.insert(descriptor, (number, event.u64));
            event.u64 = number;
        }
        None => {}
    });
    // SAFETY: the event outlives the call, which only reads it.
    unsafe { libc::syscall(libc::SYS_epoll_ctl, set, action, descriptor, &raw const event) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_wait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int {
    // SAFETY: the caller has room for that many events.
    let count = unsafe { libc::epoll_pwait(set, events, room, timeout, std::ptr::null()) };
    REGISTRATIONS.with_borrow(|all| {
        let Some(all) = all.as_ref().filter(|_| count > 0) else { return count };
        // SAFETY: the kernel has filled in that many.
        let (events, mut kept) = (unsafe { std::slice::from_raw_parts_mut(events, count as usize) }, 0);
        for index in 0..events.len() {
            let event @ epoll_event { u64: reported, .. } = events[index];
            if let Some(&(_, data)) =
                all.live.get(&(reported as c_int)).filter(|(number, _)| *number == reported)
            {
                events[kept] = epoll_event { u64: data, ..event };
                kept += 1;
            }
        }
        kept as c_int
    })
}
