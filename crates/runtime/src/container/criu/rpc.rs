//! The part of CRIU's RPC protocol that is used: one protobuf message a packet, on a SOCK_SEQPACKET socket.

use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};
use prost::Message;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::net::UnixDatagram;

pub(super) const DUMP: i32 = 1;
pub(super) const RESTORE: i32 = 2;
const NOTIFY: i32 = 6;
pub(super) const IGNORE_CGROUPS: i32 = 0;
pub(super) const SKIP_NETWORK_LOCK: i32 = 3;
/// Records the CPU's features in the image, and refuses to restore where an instruction is missing.
pub(super) const CHECK_CPU: u32 = 0b1101;
const MAX_PACKET: usize = 16 << 10;

#[derive(Message)]
pub(super) struct Options {
    #[prost(int32, required, tag = "1")]
    pub(super) image_directory: i32,
    #[prost(int32, optional, tag = "2")]
    pub(super) pid: Option<i32>,
    #[prost(bool, tag = "3")]
    pub(super) leave_running: bool,
    #[prost(bool, tag = "5")]
    pub(super) tcp_established: bool,
    #[prost(bool, tag = "8")]
    pub(super) file_locks: bool,
    #[prost(string, tag = "10")]
    pub(super) log_file: String,
    #[prost(bool, tag = "12")]
    pub(super) notify: bool,
    #[prost(string, optional, tag = "13")]
    pub(super) root: Option<String>,
    #[prost(int32, required, tag = "17")]
    pub(super) work_directory: i32,
    #[prost(bool, tag = "18")]
    pub(super) link_remap: bool,
    #[prost(uint32, tag = "20")]
    pub(super) cpu_checks: u32,
    #[prost(int32, optional, tag = "34")]
    pub(super) cgroup_mode: Option<i32>,
    #[prost(uint32, tag = "35")]
    pub(super) largest_deleted_file: u32,
    #[prost(string, repeated, tag = "36")]
    pub(super) watch_search_paths: Vec<String>,
    #[prost(string, repeated, tag = "37")]
    pub(super) external: Vec<String>,
    #[prost(uint32, tag = "38")]
    pub(super) empty_namespaces: u32,
    #[prost(string, optional, tag = "44")]
    pub(super) freeze_cgroup: Option<String>,
    #[prost(bool, tag = "46")]
    pub(super) skip_unaccepted_connections: bool,
    #[prost(int32, tag = "64")]
    pub(super) network_lock: i32,
    #[prost(bool, tag = "69")]
    pub(super) leave_stopped: bool,
}

#[derive(Message)]
struct Request {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(message, optional, tag = "2")]
    options: Option<Options>,
    #[prost(bool, tag = "3")]
    proceed: bool,
}

#[derive(Message)]
struct Response {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(bool, required, tag = "2")]
    success: bool,
    #[prost(message, optional, tag = "5")]
    step: Option<Step>,
}

/// A point at which CRIU waits to be told to go on.
#[derive(Message)]
pub(super) struct Step {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(int32, tag = "2")]
    pub(super) pid: i32,
}

/// If this is dropped while CRIU waits at a step, CRIU undoes its work.
pub(super) struct Connection(UnixDatagram);

impl Connection {
    /// The second value is CRIU's end.
    pub(super) fn pair() -> Result<(Self, OwnedFd)> {
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        Ok((Self(UnixDatagram::from_std(ours.into())?), theirs))
    }

    async fn send(&self, request: Request) -> Result<()> {
        Ok(self.0.send(&request.encode_to_vec()).await.map(drop)?)
    }

    pub(super) async fn begin(&self, kind: i32, options: Options) -> Result<()> {
        self.send(Request { kind, options: Some(options), proceed: false }).await
    }

    pub(super) async fn proceed(&self) -> Result<()> {
        self.send(Request { kind: NOTIFY, options: None, proceed: true }).await
    }

    /// `None` once CRIU has succeeded.
    pub(super) async fn next(&self) -> Result<Option<Step>> {
        let mut packet = Vec::with_capacity(MAX_PACKET);
        ensure!(self.0.recv_buf(&mut packet).await? > 0, "CRIU ended without an answer");
        let response = Response::decode(&packet[..])?;
        ensure!(response.success, "CRIU failed");
        Ok(response.step.filter(|_| response.kind == NOTIFY))
    }
}
