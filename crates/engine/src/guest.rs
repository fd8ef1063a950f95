//! The connection to a guest. Whatever it sends may be a lie, so every size and count has a bound.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt};
use hibernal_protocol::channel::{MAX_CHANNELS, Opener};
use hibernal_protocol::frame::{self, Frame, bulk};
use hibernal_protocol::{Channel, End, Reply, Request};
use hibernal_runtime::Instance;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;

use crate::activity::Busy;
use crate::{Error, ErrorKind, Result};

/// Ports and other calls each get half of the channels, so that a busy port cannot keep commands out.
const CALLS_OF_A_KIND: usize = MAX_CHANNELS as usize / 2;
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(30);

#[derive(Debug, Clone)]
pub(crate) struct Guest {
    opener: Opener,
    connection: AbortHandle,
    calls: Arc<Semaphore>,
    tunnels: Arc<Semaphore>,
    /// Passed on to each call, which then keeps the sandbox awake.
    busy: Option<Arc<Busy>>,
}

impl Guest {
    /// Does not wait for the guest to answer.
    pub(crate) async fn connect(instance: &dyn Instance) -> Result<Self> {
        // Boxed, since its callers' futures are nested nearly as deep as the compiler allows.
        Self::over(instance.connect().await?).boxed().await
    }

    pub(crate) async fn over(line: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<Self> {
        let (opener, connection) = Opener::connect(line).await.map_err(Error::guest)?;
        let slots = || Arc::new(Semaphore::new(CALLS_OF_A_KIND));
        Ok(Self {
            opener,
            connection: tokio::spawn(connection).abort_handle(),
            calls: slots(),
            tunnels: slots(),
            busy: None,
        })
    }

    pub(crate) fn for_request(self, busy: Busy) -> Self {
        Self { busy: Some(Arc::new(busy)), ..self }
    }

    /// Ends every call, even one whose client has stopped reading and would never notice.
    pub(crate) fn disconnect(&self) {
        self.connection.abort();
    }

    pub(crate) fn is_connected(&self) -> bool {
        !self.connection.is_finished()
    }

    pub(crate) async fn begin(&self, request: &Request) -> Result<Call> {
        let (slots, what) = match request {
            Request::Dial { .. } => (&self.tunnels, "connections to its ports"),
            _ => (&self.calls, "calls"),
        };
        let slot = slots.clone().try_acquire_owned().map_err(|_| {
            Error::new(
                ErrorKind::Exhausted,
                format!("the sandbox has {CALLS_OF_A_KIND} {what} open, which is the limit"),
            )
        })?;
        let mut channel = self.opener.open().await.map_err(Error::guest)?;
        frame::send(&mut channel, request).await.map_err(Error::guest)?;
        Ok(Call { channel, _slot: slot, _busy: self.busy.clone() })
    }

    /// The workload must be frozen, unless this has been done before.
    pub(crate) async fn disown(&self) -> Result<()> {
        let answer = tokio::time::timeout(PATIENCE, self.call(&Request::Disown)).await;
        answer.unwrap_or_else(|_| Err(anyhow::anyhow!("the restored guest does not answer").into()))
    }

    pub(crate) async fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.begin(request).await?.reply().await
    }
}

/// A call in progress. Once a port is dialled, it is the byte stream to that port.
#[derive(Debug)]
pub struct Call {
    channel: Channel,
    _slot: OwnedSemaphorePermit,
    _busy: Option<Arc<Busy>>,
}

impl Call {
    pub(crate) async fn reply<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(self.answer().await??)
    }

    /// The inner error is the guest's refusal, and the outer a failure to hear from it.
    pub(crate) async fn answer<T: DeserializeOwned>(&mut self) -> Result<Reply<T>> {
        frame::receive(&mut self.channel).await.map_err(Error::guest)
    }

    pub(crate) async fn send(&mut self, message: &impl serde::Serialize) -> Result<()> {
        frame::send(&mut self.channel, message).await.map_err(Error::guest)
    }

    pub(crate) async fn frame<M: DeserializeOwned>(&mut self) -> Result<Frame<M>> {
        frame::next(&mut self.channel).await.map_err(Error::guest)
    }

    /// The replies up to the one that is `None`.
    pub(crate) fn replies<T: DeserializeOwned>(self) -> impl Stream<Item = Result<T>> {
        futures_util::stream::try_unfold(self, |mut call| async {
            Ok(call.reply::<Option<T>>().await?.map(|item| (item, call)))
        })
    }

    /// The data up to the reply that ends it.
    pub(crate) fn download(self) -> impl Stream<Item = Result<Bytes>> {
        futures_util::stream::try_unfold((self, bulk::Reader::default()), |(mut call, mut reader)| async {
            match reader.next::<Reply<()>>(&mut call.channel.incoming).await.map_err(Error::guest)? {
                Frame::Data(_, data) => Ok(Some((data, (call, reader)))),
                Frame::Message(end) => Ok(end.map(|()| None)?),
            }
        })
    }

    /// Sends `data` and returns the reply. If `data` fails, the guest sees the call cut instead of ended.
    pub(crate) async fn upload<T: DeserializeOwned>(
        mut self,
        data: impl Stream<Item = Result<Bytes>>,
    ) -> Result<T> {
        let Channel { incoming, outgoing } = &mut self.channel;
        let send = async {
            let mut data = std::pin::pin!(data);
            while let Some(chunk) = data.next().await.transpose()? {
                // A guest that stops listening has a reason, which arrives as its reply.
                if bulk::send_data(outgoing, chunk).await.is_err() {
                    break;
                }
            }
            drop(frame::send(outgoing, &End).await);
            std::future::pending().await
        };
        tokio::select! {
            failure = send => failure,
            reply = frame::receive::<Reply<T>>(incoming) => Ok(reply.map_err(Error::guest)??),
        }
    }
}

impl AsyncRead for Call {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.channel).poll_read(cx, buf)
    }
}

impl AsyncWrite for Call {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.channel).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.channel).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.channel).poll_shutdown(cx)
    }
}
