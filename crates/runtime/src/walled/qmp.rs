//! QEMU's monitor. What it says is as hostile as its guest.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Interest, Take};
use tokio::net::UnixStream;

use super::jail::short_path;

/// All that one connection may bring.
const MOST_BYTES: u64 = 1 << 20;

pub(super) struct Monitor(BufReader<Take<UnixStream>>);

impl Monitor {
    pub(super) async fn connect(socket: &Path) -> Result<Self> {
        let (path, _open) = short_path(socket)?;
        let socket = UnixStream::connect(path).await.context("cannot reach QEMU")?;
        let mut monitor = Self(BufReader::new(socket.take(MOST_BYTES)));
        monitor.call("qmp_capabilities", json!({})).await.map(|_| monitor)
    }

    pub(super) async fn call(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.call_with(command, arguments, &[]).await
    }

    pub(super) async fn call_with(
        &mut self,
        command: &str,
        arguments: Value,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<Value> {
        // An answer that was meant for a server that has died has another id.
        let id = rand::random::<u32>();
        let request = format!("{}\n", json!({ "execute": command, "arguments": arguments, "id": id }));
        let socket = self.0.get_ref().get_ref();
        let send = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(descriptors));
            Ok(rustix::net::sendmsg(
                socket,
                &[IoSlice::new(request.as_bytes())],
                &mut control,
                SendFlags::NOSIGNAL,
            )?)
        };
        socket.async_io(Interest::WRITABLE, send).await?;
        let mut answer = self.next(|message| message["id"] == id).await?;
        match answer["error"]["desc"].as_str() {
            Some(complaint) => bail!("QEMU: {complaint:.400}"),
            None => Ok(answer["return"].take()),
        }
    }

    /// Skips all other messages.
    pub(super) async fn next(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        loop {
            let mut line = String::new();
            if self.0.read_line(&mut line).await? == 0 {
                bail!("QEMU has hung up");
            }
            if let Some(message) = serde_json::from_str(&line).ok().filter(&is_wanted) {
                return Ok(message);
            }
        }
    }
}
