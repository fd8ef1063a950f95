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
const MAX_FRAME: u32 = 128 << 10;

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
        Ok(Channel { send, receive: Receive::Pending(response), unread: Bytes::new() })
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
                let receive = Receive::Open(request.into_body());
                return Some(Channel { send, receive, unread: Bytes::new() });
            }
        }
    }
}

/// Dropping a channel cancels the call and may discard unsent bytes; shut it down first to keep them.
#[derive(Debug)]
pub struct Channel {
    send: SendStream<Bytes>,
    receive: Receive,
    unread: Bytes,
}

#[derive(Debug)]
enum Receive {
    Pending(ResponseFuture),
    Open(RecvStream),
    Failed,
}

impl Channel {
    /// Completes when the other side has dropped the channel.
    pub async fn hung_up(&mut self) {
        drop(poll_fn(|cx| self.send.poll_reset(cx)).await);
    }
}

impl AsyncRead for Channel {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        while this.unread.is_empty() {
            match &mut this.receive {
                Receive::Pending(response) => {
                    let response = ready!(Pin::new(response).poll(cx));
                    this.receive = response.map_or(Receive::Failed, |head| Receive::Open(head.into_body()));
                }
                Receive::Open(stream) => {
                    let Some(data) = ready!(stream.poll_data(cx)) else { return Poll::Ready(Ok(())) };
                    this.unread = data.map_err(aborted)?;
                    stream.flow_control().release_capacity(this.unread.len()).map_err(aborted)?;
                }
                Receive::Failed => return Poll::Ready(Err(aborted("the call was not answered"))),
            }
        }
        let length = this.unread.len().min(buf.remaining());
        buf.put_slice(&this.unread.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Channel {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let send = &mut self.get_mut().send;
        send.reserve_capacity(buf.len());
        while send.capacity() == 0 && !buf.is_empty() {
            ready!(send.poll_capacity(cx)).ok_or_else(|| aborted("the call has ended"))?.map_err(aborted)?;
        }
        let length = buf.len().min(send.capacity());
        send.send_data(Bytes::copy_from_slice(&buf[..length]), false).map_err(aborted)?;
        Poll::Ready(Ok(length))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.get_mut().send.send_data(Bytes::new(), true).map_err(aborted))
    }
}
