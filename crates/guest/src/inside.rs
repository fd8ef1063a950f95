//! What this program does when it is run as `hibernal` inside the sandbox.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use hibernal_protocol::frame::blocking;
use hibernal_protocol::{Ask, Failure, FailureKind, LISTENER_NAME, MAX_CHECKPOINT, Reply};

use crate::hold;

const USAGE: &str = "usage: hibernal keep-awake DURATION    (such as 10min; at most 24h; 0s ends the hold)
       hibernal save                   (returns when all that was written is in the store)
       hibernal flush                  (the same without a store too, and for buckets)
       hibernal checkpoint put NAME --version N <DOCUMENT
       hibernal checkpoint get NAME --accept N[,N...]    (exits with 3 if there is none)
       hibernal checkpoint ls
       hibernal env                    (prints the sandbox's variables as JSON)";

pub(crate) fn usage() -> Failure {
    Failure::new(FailureKind::Invalid, USAGE)
}

pub(crate) fn run() -> Reply<()> {
    let arguments: Vec<_> =
        std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let words =
        arguments.iter().flat_map(|word| word.splitn(if word.starts_with("--") { 2 } else { 1 }, '='));
    let number = |text: &str| text.trim().parse().map_err(|_| usage());
    let ask = match words.collect::<Vec<_>>()[..] {
        ["keep-awake", duration] => return hold::command(duration),
        ["save"] => Ask::Save,
        ["flush"] => Ask::Flush,
        ["env"] => Ask::Env,
        ["checkpoint", "ls"] => Ask::ListCheckpoints,
        ["checkpoint", "put", name, "--version", version] => {
            Ask::PutCheckpoint { name: name.into(), version: number(version)?, document: document()? }
        }
        ["checkpoint", "get", name, "--accept", versions] => Ask::GetCheckpoint {
            name: name.into(),
            accept: versions.split(',').map(number).collect::<Reply<_>>()?,
        },
        _ => return Err(usage()),
    };
    let exchange = || {
        let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(LISTENER_NAME)?)?;
        blocking::send(&socket, &ask).and_then(|()| blocking::receive::<Reply<String>>(&socket))
    };
    let unreachable =
        |error| Failure::new(FailureKind::Internal, format!("cannot reach the sandbox's guest: {error}"));
    Ok(io::stdout().write_all(exchange().map_err(unreachable)??.as_bytes())?)
}

fn document() -> Reply<String> {
    let mut bytes = Vec::new();
    io::stdin().take(MAX_CHECKPOINT as u64 + 1).read_to_end(&mut bytes)?;
    hibernal_protocol::checkpoint_text(bytes)
}
