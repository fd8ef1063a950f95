//! Many byte channels over one connection, as HTTP/2 streams.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// How many channels one connection carries at once.
pub const MAX_CHANNELS: u32 = 1024;
const WINDOW: u32 = 256 << 10;
/// Room for every channel to be full, so that stalled readers never hold up the others.
const CONNECTION_WINDOW: u32 = MAX_CHANNELS * WINDOW;
/// Half a window, so that the next frame can be sent while one is being read.
const MAX_FRAME: u32 = WINDOW / 2;

/// Every loss of a channel or its connection is `ConnectionAborted`.
fn aborted(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(ErrorKind::ConnectionAborted, error)
}

/// The server's end of a connection.
#[derive(Debug, Clone)]
pub struct Opener(SendRequest<Bytes>);

impl Opener {
    /// The second value carries the traffic: poll it until it ends, or drop it to hang up.
    pub async fn connect<T: AsyncRead + AsyncWrite + Unpin>(
        io: T,
    ) -> io::Result<(Self, impl Future<Output = ()>)> {
        let (requests, connection) = h2::client::Builder::new()
            .initial_window_size(WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME)
            .max_header_list_size(1024)
            .enable_push(false)
            .handshake(io)
            .await
            .map_err(aborted)?;
        Ok((Self(requests), async { drop(connection.await) }))
    }

    /// Does not wait for the guest, so that a call costs one round trip.
    pub async fn open(&self) -> io::Result<Channel> {
        let request = http::Request::post("http://guest/").body(()).map_err(aborted)?;
        let mut requests = self.0.clone().ready().await.map_err(aborted)?;
        let (response, send) = requests.send_request(request, false).map_err(aborted)?;
        Ok(Channel::new(send, Receive::Pending(response)))
    }
}

/// The guest's end of a connection. Traffic moves only while `accept` is being polled.
#[derive(Debug)]
pub struct Acceptor<T>(h2::server::Connection<T, Bytes>);

impl<T: AsyncRead + AsyncWrite + Unpin> Acceptor<T> {
    pub async fn new(io: T) -> io::Result<Self> {
        let connection = h2::server::Builder::new()
            .initial_window_size(WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME)
            // Clients that hang up cancel calls in bursts, which h2 would otherwise take for an attack.
            .max_pending_accept_reset_streams(MAX_CHANNELS as usize)
            .max_local_error_reset_streams(None)
            .handshake(io);
        Ok(Self(connection.await.map_err(aborted)?))
    }

    /// Returns `None` when the connection has ended.
    pub async fn accept(&mut self) -> Option<Channel> {
        loop {
            let (request, mut respond) = self.0.accept().await?.ok()?;
            if let Ok(send) = respond.send_response(http::Response::new(()), false) {
                return Some(Channel::new(send, Receive::Open(request.into_body())));
            }
        }
    }
}

/// Dropping a channel cancels the call and may discard unsent bytes; shut it down first to keep them.
#[derive(Debug)]
pub struct Channel {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
}

#[derive(Debug)]
pub struct Incoming {
    receive: Receive,
    unread: Bytes,
}

#[derive(Debug)]
pub struct Outgoing(SendStream<Bytes>);

#[derive(Debug)]
enum Receive {
    Pending(ResponseFuture),
    Open(RecvStream),
    Failed,
}

impl Channel {
    fn new(send: SendStream<Bytes>, receive: Receive) -> Self {
        Self { incoming: Incoming { receive, unread: Bytes::new() }, outgoing: Outgoing(send) }
    }

    /// Completes when the other side has dropped the channel.
    pub async fn hung_up(&mut self) {
        drop(poll_fn(|cx| self.outgoing.0.poll_reset(cx)).await);
    }
}

impl Incoming {
    /// Of a call that is lost after these bytes.
    #[cfg(test)]
    pub(crate) fn cut_after(unread: Bytes) -> Self {
        Self { receive: Receive::Failed, unread }
    }

    /// Reads without a copy. It gives no bytes at the end.
    pub async fn receive(&mut self, most: usize) -> io::Result<Bytes> {
        poll_fn(|cx| self.poll_receive(cx, most)).await
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>, most: usize) -> Poll<io::Result<Bytes>> {
        while self.unread.is_empty() {
            match &mut self.receive {
                Receive::Pending(response) => {
                    let response = ready!(Pin::new(response).poll(cx));
                    self.receive = response.map_or(Receive::Failed, |head| Receive::Open(head.into_body()));
                }
                Receive::Open(stream) => {
                    let Some(data) = ready!(stream.poll_data(cx)) else { break };
                    self.unread = data.map_err(aborted)?;
                    stream.flow_control().release_capacity(self.unread.len()).map_err(aborted)?;
                }
                Receive::Failed => return Poll::Ready(Err(aborted("the call was not answered"))),
            }
        }
        Poll::Ready(Ok(self.unread.split_to(most.min(self.unread.len()))))
    }
}

impl Outgoing {
    /// Writes without a copy.
    pub async fn send(&mut self, mut data: Bytes) -> io::Result<()> {
        while !data.is_empty() {
            let room = poll_fn(|cx| self.poll_room(cx, data.len())).await?;
            self.0.send_data(data.split_to(room), false).map_err(aborted)?;
        }
        Ok(())
    }

    fn poll_room(&mut self, cx: &mut Context<'_>, wanted: usize) -> Poll<io::Result<usize>> {
        self.0.reserve_capacity(wanted);
        while self.0.capacity() == 0 && wanted > 0 {
            ready!(self.0.poll_capacity(cx))
                .ok_or_else(|| aborted("the call has ended"))?
                .map_err(aborted)?;
        }
        Poll::Ready(Ok(wanted.min(self.0.capacity())))
    }
}

impl AsyncRead for Incoming {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_receive(cx, buf.remaining()).map_ok(|data| buf.put_slice(&data))
    }
}

impl AsyncRead for Channel {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().incoming).poll_read(cx, buf)
    }
}

impl AsyncWrite for Outgoing {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let room = ready!(self.poll_room(cx, buf.len()))?;
        self.0.send_data(Bytes::copy_from_slice(&buf[..room]), false).map_err(aborted)?;
        Poll::Ready(Ok(room))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.get_mut().0.send_data(Bytes::new(), true).map_err(aborted))
    }
}

impl AsyncWrite for Channel {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.outgoing).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.outgoing).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.outgoing).poll_shutdown(cx)
    }
}
