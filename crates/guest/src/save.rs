//! Saves that are asked for from inside. A program connects to the guest's socket, and reads the outcome to its end.

use std::cell::RefCell;
use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use hibernal_protocol::{Channel, LISTENER_NAME, Reply, frame};
use tokio::sync::Notify;

use crate::session::reply;

const MOST_WAITING: usize = 64;
const SAVED: &str = "saved ";

#[derive(Default)]
pub(crate) struct Requests {
    /// They stay through the loss of a connection, so that the next server answers them.
    waiting: RefCell<Vec<UnixStream>>,
    arrived: Notify,
}

impl Requests {
    pub(crate) fn add(&self, socket: tokio::net::UnixStream) {
        let (Ok(mut socket), mut waiting) = (socket.into_std(), self.waiting.borrow_mut()) else { return };
        if waiting.len() < MOST_WAITING {
            waiting.push(socket);
            self.arrived.notify_waiters();
        } else {
            drop(write!(socket, "{MOST_WAITING} requests for a save are waiting already"));
        }
    }

    pub(crate) async fn relay(&self, channel: &mut Channel) -> Reply<()> {
        while self.waiting.borrow().is_empty() {
            self.arrived.notified().await;
        }
        // Those that come from here on may have written after the save has begun.
        let count = self.waiting.borrow().len();
        reply(channel, ()).await?;
        let outcome = match frame::receive::<Reply<String>>(channel).await? {
            Ok(save) => format!("{SAVED}{save}"),
            Err(failure) => failure.message,
        };
        for mut socket in self.waiting.borrow_mut().drain(..count) {
            drop(socket.write(outcome.as_bytes()));
        }
        reply(channel, ()).await
    }
}

pub(crate) fn command() -> Result<(), String> {
    let ask =
        || io::read_to_string(UnixStream::connect_addr(&SocketAddr::from_abstract_name(LISTENER_NAME)?)?);
    let outcome = ask().map_err(|error| format!("cannot reach the sandbox's guest: {error}"))?;
    let save = outcome.strip_prefix(SAVED).ok_or_else(|| format!("cannot save: {outcome}"))?;
    writeln!(io::stdout(), "{save}").map_err(|error| error.to_string())
}
