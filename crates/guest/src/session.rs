//! Accepts the server's connection and answers its calls.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use hibernal_protocol::channel::Acceptor;
use hibernal_protocol::{Activity, Channel, Failure, FailureKind, Hello, Reply, Request, VERSION, frame};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::task::{JoinHandle, JoinSet, spawn_local};

use crate::{Guest, commands, files, hold, status};

const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves one connection of the server's at a time; a new one replaces the last. Only a container's come this way.
pub(crate) async fn serve(guest: Rc<Guest>, listener: UnixListener, expects_server: bool) {
    let mut current: Option<JoinHandle<()>> = None;
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Out of descriptors. There is no event for one becoming free.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        // The socket's name is visible inside the sandbox. Only a peer outside it has no pid here.
        if !expects_server || !socket.peer_cred().is_ok_and(|peer| peer.pid() == Some(0)) {
            guest.asks.accept(socket);
            continue;
        }
        if let Some(last) = current.take() {
            last.abort();
            drop(last.await);
        }
        let guest = guest.clone();
        current = Some(spawn_local(async move {
            if let Ok(lent) = socket.async_io(Interest::READABLE, || receive_descriptors(&socket)).await {
                drop(session(guest, socket, lent).await);
            }
        }));
    }
}

pub(crate) async fn session(
    guest: Rc<Guest>,
    socket: impl AsyncRead + AsyncWrite + Unpin,
    descriptors: Vec<OwnedFd>,
) -> io::Result<()> {
    let _loan = guest.workers.borrow_cgroup(descriptors)?;
    let mut acceptor = Acceptor::new(socket).await?;
    let mut calls = JoinSet::new();
    while let Some(mut channel) = acceptor.accept().await {
        while calls.try_join_next().is_some() {}
        let guest = guest.clone();
        calls.spawn_local(async move {
            if let Err(failure) = answer(&guest, &mut channel).await {
                drop(frame::send(&mut channel, &Reply::<()>::Err(failure)).await);
            }
            drop(channel.shutdown().await);
        });
    }
    Ok(())
}

/// A connection opens with one byte that carries the descriptors of the workload's cgroup.
fn receive_descriptors(socket: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(16))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => Ok(descriptors.collect()),
        _ => Err(io::Error::other("the server sent no descriptors")),
    }
}

async fn answer(guest: &Rc<Guest>, channel: &mut Channel) -> Reply<()> {
    match frame::receive(channel).await? {
        Request::Hello => reply(channel, Hello { version: VERSION }).await,
        Request::Start { spec, until } => commands::start(guest, spec).await?.serve(channel, until).await,
        Request::Attach { command, offset, until } => {
            guest.commands.until_launched(&command).await;
            guest.commands.find(&command)?.listen(offset)?.serve(channel, until).await
        }
        Request::Input { command, terminal } => {
            guest.commands.find(&command)?.feed(channel, terminal).await?;
            reply(channel, ()).await
        }
        Request::Control { command, action } => {
            guest.commands.find(&command)?.control(action)?;
            reply(channel, ()).await
        }
        Request::Running => guest.commands.report_running(channel).await,
        Request::Activity => {
            reply(channel, Activity { held_until_ms: hold::until(), ..guest.commands.activity() }).await
        }
        Request::AwaitAsk => guest.asks.relay(channel).await,
        Request::Disown => {
            guest.commands.disown();
            reply(channel, ()).await
        }
        Request::Status(text) => reply(channel, status::write(&text)?).await,
        Request::Journal { since, follow } => guest.commands.journal(channel, since, follow).await,
        Request::File(request) => files::relay(&guest.workers, request, channel).await,
        Request::CreateWatcher { id, watch } => {
            guest.watchers.create(&guest.workers, id, watch).await?;
            reply(channel, ()).await
        }
        Request::DrainWatcher { id } => reply(channel, guest.watchers.drain(&id).await?).await,
        Request::RemoveWatcher { id } => reply(channel, guest.watchers.remove(&id)?).await,
        Request::Dial { addresses, port } => {
            let mut socket = dial(&addresses, port).await?;
            reply(channel, ()).await?;
            // From here on the channel carries the port's bytes, among which a failure has no place.
            drop(tokio::io::copy_bidirectional(channel, &mut socket).await);
            Ok(())
        }
    }
}

pub(crate) async fn reply(channel: &mut Channel, value: impl Serialize) -> Reply<()> {
    Ok(frame::send(channel, &Reply::Ok(value)).await?)
}

async fn dial(addresses: &[IpAddr], port: u16) -> Reply<TcpStream> {
    for &address in addresses {
        if let Ok(Ok(socket)) = tokio::time::timeout(DIAL_TIMEOUT, TcpStream::connect((address, port))).await
        {
            socket.set_nodelay(true)?;
            return Ok(socket);
        }
    }
    Err(Failure::new(FailureKind::PortClosed, format!("nothing listens on port {port}")))
}
