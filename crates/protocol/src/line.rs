//! The line to a guest that has a kernel of its own.
//!
//! Such a guest has no socket that the host could connect to and that would survive a dump. It has one pipe each way,
//! which outlast every server. On them go [frames](crate::frame): the messages here, and as data the bytes of the
//! connection that is open.
//!
//! A server that dies can leave no part of a frame in the guest's pipe, since it writes none that is larger than
//! [`ATOMIC`]. It can have read a part of one, so the next server skips all up to the answer to its greeting.

use serde::{Deserialize, Serialize};

use crate::Reply;

/// What Linux writes to a pipe whole or not at all.
pub const ATOMIC: usize = 4096;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToGuest {
    /// Ends any connection.
    Greet(u64),
    /// Means nothing. A restored gVisor can miss that something has arrived, until more does.
    Nudge,
    /// Begins the connection with this number, in the place of any other.
    Open(u64),
    Close,
    Order(u64, Order),
}

/// Each has the number of what it answers.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromGuest {
    Greeted(u64),
    /// The data that follows belongs to this connection.
    Opened(u64),
    Closed(u64),
    Done(u64, Reply<()>),
}

/// What the host's kernel does for a container. Each can be repeated.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// Keeps every process but the guest from running.
    Hold,
    /// Sets the clock and renews the kernel's randomness, and then ends a hold.
    Release { now_us: u64, seed: [u8; 32] },
    /// Writes out all that the kernel has cached.
    Flush,
    /// Sets the limit on processes, and grows the filesystem once its device has this size.
    Fit { pids: u32, device_bytes: Option<u64> },
}
