//! The guest's end of the [line](hibernal_protocol::line).

use std::fs::File;
use std::io;
use std::rc::Rc;

use hibernal_protocol::frame::{self, CHUNK, Frame, Stream};
use hibernal_protocol::line::{FromGuest, ToGuest};
use rustix::fs::OFlags;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream, ReadHalf, WriteHalf};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::Kernel;
use crate::{Guest, session};

type Outbox = mpsc::Sender<Frame<FromGuest>>;

/// Dropping it ends the connection.
struct Connection {
    input: WriteHalf<DuplexStream>,
    tasks: JoinSet<()>,
}

pub(super) fn serve(
    guest: Rc<Guest>,
    kernel: Kernel,
    incoming: File,
    outgoing: File,
) -> io::Result<impl Future<Output = io::Result<()>>> {
    [&incoming, &outgoing].into_iter().try_for_each(|end| rustix::fs::fcntl_setfl(end, OFlags::NONBLOCK))?;
    let incoming = BufReader::with_capacity(CHUNK, Receiver::from_file_unchecked(incoming)?);
    let mut outgoing = Sender::from_file_unchecked(outgoing)?;
    // One task writes, so that no frame is ever cut short.
    let (outbox, mut queue) = mpsc::channel(2);
    let write = async move {
        while let Some(next) = queue.recv().await {
            match next {
                Frame::Message(message) => frame::send(&mut outgoing, &message).await?,
                Frame::Data(stream, data) => frame::send_data(&mut outgoing, stream, &data).await?,
            }
        }
        Ok(())
    };
    Ok(async move { tokio::try_join!(read(guest, kernel, incoming, outbox), write).map(drop) })
}

async fn read(
    guest: Rc<Guest>,
    kernel: Kernel,
    mut incoming: BufReader<Receiver>,
    outbox: Outbox,
) -> io::Result<()> {
    let mut connection: Option<Connection> = None;
    let tell = async |message| outbox.send(Frame::Message(message)).await.map_err(io::Error::other);
    loop {
        let message = match frame::next(&mut incoming).await? {
            Frame::Message(message) => message,
            Frame::Data(_, data) => {
                if let Some(connection) = &mut connection {
                    // It fails only for a connection that has ended, of which the server is told.
                    drop(connection.input.write_all(&data).await);
                }
                continue;
            }
        };
        if let Some(mut last) =
            connection.take_if(|_| !matches!(message, ToGuest::Order(..) | ToGuest::Nudge))
        {
            last.tasks.shutdown().await;
        }
        match message {
            ToGuest::Greet(number) => tell(FromGuest::Greeted(number)).await?,
            ToGuest::Close | ToGuest::Nudge => {}
            ToGuest::Open(number) => {
                tell(FromGuest::Opened(number)).await?;
                connection = Some(open(&guest, kernel, number, outbox.clone()));
            }
            ToGuest::Order(number, order) => {
                let done = kernel.obey(order, &guest.workers).await;
                tell(FromGuest::Done(number, done.map_err(Into::into))).await?;
            }
        }
    }
}

fn open(guest: &Rc<Guest>, kernel: Kernel, number: u64, outbox: Outbox) -> Connection {
    let (ours, theirs) = tokio::io::duplex(CHUNK);
    let ((output, input), mut tasks, guest) = (tokio::io::split(ours), JoinSet::new(), guest.clone());
    tasks.spawn_local(async move {
        if let Ok(cgroup) = kernel.cgroup() {
            drop(session::session(guest, theirs, cgroup).await);
        }
    });
    tasks.spawn_local(relay(output, number, outbox));
    Connection { input, tasks }
}

async fn relay(mut output: ReadHalf<DuplexStream>, number: u64, outbox: Outbox) {
    let mut data = Vec::with_capacity(CHUNK);
    while let Ok(1..) = output.read_buf(&mut data).await {
        drop(outbox.send(Frame::Data(Stream::Main, bytes::Bytes::copy_from_slice(&data))).await);
        data.clear();
    }
    drop(outbox.send(Frame::Message(FromGuest::Closed(number))).await);
}
