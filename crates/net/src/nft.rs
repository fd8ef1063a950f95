//! Talking to nftables through its own program. The functions block.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::Deserialize;
use serde_json::Value;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

#[derive(Debug, Deserialize)]
pub(crate) struct Chain {
    pub(crate) family: String,
    pub(crate) table: String,
    pub(crate) name: String,
    pub(crate) hook: Option<String>,
    #[serde(rename = "type")]
    pub(crate) kind: Option<String>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Rule {
    pub(crate) handle: u64,
    #[serde(default)]
    expr: Vec<Value>,
}

impl Rule {
    pub(crate) fn accepts_link(&self, link: &str) -> bool {
        self.expr.first().is_some_and(|first| first["match"]["right"] == link)
            && self.expr.last().is_some_and(|last| last.get("accept").is_some())
    }
}

pub fn check_nftables() -> Result<()> {
    chains().map(drop)
}

/// Applies a script as one transaction.
pub(crate) fn apply(script: &str) -> Result<()> {
    nft(&["--file", "-"], script).map(drop)
}

/// As `apply`, for commands that hold names which others chose.
pub(crate) fn apply_json(commands: Vec<Value>) -> Result<()> {
    nft(&["--json", "--file", "-"], &serde_json::json!({ "nftables": commands }).to_string()).map(drop)
}

pub(crate) fn chains() -> Result<Vec<Chain>> {
    list("chain", &["chains"])
}

pub(crate) fn rules(chain: &Chain) -> Result<Vec<Rule>> {
    list("rule", &["chain", &chain.family, &chain.table, &chain.name])
}

fn list<T: serde::de::DeserializeOwned>(kind: &str, what: &[&str]) -> Result<Vec<T>> {
    let listing: Value = serde_json::from_slice(&nft(&[&["--json", "list"], what].concat(), "")?)?;
    let objects = listing["nftables"].as_array().into_iter().flatten().filter_map(|object| object.get(kind));
    Ok(objects.map(T::deserialize).collect::<Result<_, _>>()?)
}

fn nft(arguments: &[&str], input: &str) -> Result<Vec<u8>> {
    let mut command = Command::new("nft");
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().context("cannot run nft; install the package nftables")?;
    let sent = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "nft failed: {}", complaint.lines().next().unwrap_or_default());
    sent.transpose()?;
    Ok(output.stdout)
}

/// The kernel's notices of changes to the rules.
#[derive(Debug)]
pub(crate) struct Changes(AsyncFd<OwnedFd>);

impl Changes {
    pub(crate) fn subscribe() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            flags,
            Some(netlink::NETFILTER),
        )?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, 1 << (libc::NFNLGRP_NFTABLES - 1)))?;
        // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it lives.
        Ok(Self(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?))
    }

    /// Completes once anything has changed since the last call.
    pub(crate) async fn next(&self) {
        // An overflow is as good a notice as any.
        let notice =
            |socket: &OwnedFd| matches!(rustix::io::read(socket, &mut [0]), Ok(_) | Err(Errno::NOBUFS));
        let wait = |socket: &OwnedFd| if notice(socket) { Ok(()) } else { Err(Errno::AGAIN.into()) };
        drop(self.0.async_io(Interest::READABLE, wait).await);
        while notice(self.0.get_ref()) {}
    }
}
