//! Bodies that are streams.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use async_compression::tokio::bufread::GzipDecoder;
use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_ENCODING;
use bytes::Bytes;
use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt};
use hibernal_engine::Error;
use hibernal_engine::protocol::frame::CHUNK;
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::access::Pass;
use crate::extract::header;
use crate::refusal::{Refusal, Result};

const LINGER: Duration = Duration::from_secs(30);
/// Long enough for `docker save` to begin.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);
const SMALL: u64 = 4 << 10;

pub(crate) type Upload = BoxStream<'static, hibernal_engine::Result<Bytes>>;

/// Many clients read no answer until they have sent the whole request, and see only a broken pipe if the
/// connection closes first. So the rest of a refused body is read and dropped, for a while.
pub(crate) fn lingering(body: Incoming) -> Body {
    Body::new(Lingering(Some(body)))
}

struct Lingering(Option<Incoming>);

impl hyper::body::Body for Lingering {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(body) = &mut self.0 else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(cx));
        if !matches!(frame, Some(Ok(_))) {
            self.0 = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if let Some(mut body) = self.0.take().filter(|body| !body.is_end_stream()) {
            tokio::spawn(tokio::time::timeout(LINGER, async move {
                while let Some(Ok(_)) = http_body_util::BodyExt::frame(&mut body).await {}
            }));
        }
    }
}

/// Fails from when the credential of its request has ended.
pub(crate) fn until_lapse(body: Body, pass: Pass) -> Body {
    Body::new(Leased { body, pass, lapsed: None })
}

/// The same, but a small one goes through, so that a key can be told of its own revocation.
pub(crate) fn answer_until_lapse(body: Body, pass: Pass) -> Body {
    match body.size_hint().exact() {
        Some(..=SMALL) => body,
        _ => until_lapse(body, pass),
    }
}

struct Leased {
    body: Body,
    pass: Pass,
    lapsed: Option<Fuse<BoxFuture<'static, ()>>>,
}

impl hyper::body::Body for Leased {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Frame<Bytes>, axum::Error>>> {
        if self.lapsed.is_none() {
            self.lapsed = self.pass.lapse().map(|lapse| lapse.happened().boxed().fuse());
        }
        if self
            .lapsed
            .as_mut()
            .is_some_and(|lapsed| lapsed.is_terminated() || lapsed.poll_unpin(cx).is_ready())
        {
            return Poll::Ready(Some(Err(axum::Error::new("its key or token has ended"))));
        }
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// The bytes of a request that may not stall.
pub(crate) fn upload(request: Request) -> Result<Upload> {
    Ok(impatient(input(request)?, LONGEST_SILENCE))
}

fn impatient(data: Upload, patience: Duration) -> Upload {
    let next = move |mut data: Upload| async move {
        let stalled = |_| Error::invalid(format!("the upload has stalled for {} s", patience.as_secs()));
        let chunk = tokio::time::timeout(patience, data.try_next()).await.map_err(stalled)??;
        Ok(chunk.map(|chunk| (chunk, data)))
    };
    stream::try_unfold(data, next).fuse().boxed()
}

/// The bytes of a request, unzipped if need be.
pub(crate) fn input(request: Request) -> Result<Upload> {
    let encoding = header(request.headers(), CONTENT_ENCODING).unwrap_or("identity").to_ascii_lowercase();
    let data = request.into_body().into_data_stream().map_err(io::Error::other);
    let data = match encoding.as_str() {
        "identity" => data.boxed(),
        "gzip" => {
            let mut decoder = GzipDecoder::new(StreamReader::new(data));
            decoder.multiple_members(true);
            ReaderStream::with_capacity(decoder, CHUNK).boxed()
        }
        _ => {
            let message = format!("the encoding {encoding:?} is not supported; use gzip or none");
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
    };
    Ok(data
        .map_err(|error| Error::invalid(format!("the upload is damaged or was cut short: {error}")))
        .boxed())
}

pub(crate) fn archive(request: Request) -> Result<impl tokio::io::AsyncRead + Unpin + Send + 'static> {
    Ok(StreamReader::new(upload(request)?.map_err(io::Error::other)))
}

/// An error aborts the connection, so that no client takes a part for the whole.
pub(crate) fn streamed(data: impl Stream<Item = hibernal_engine::Result<Bytes>> + Send + 'static) -> Body {
    Body::from_stream(data.or_else(|error| async {
        // hyper writes what it has buffered only when the body makes it wait.
        tokio::task::yield_now().await;
        Err(error)
    }))
}

/// Puts a `filler` wherever `items` is silent for `period`.
pub(crate) fn kept_alive<T: Send>(
    items: impl Stream<Item = T> + Send + 'static,
    period: Duration,
    filler: fn() -> T,
) -> impl Stream<Item = T> + Send {
    stream::unfold(items.boxed(), move |mut items| async move {
        let item = tokio::time::timeout(period, items.next()).await.unwrap_or_else(|_| Some(filler()));
        Some((item?, items))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn stalled_upload_fails_after_what_has_arrived() {
        let data = stream::iter([Ok(Bytes::from("a"))]).chain(stream::pending());
        let all: Vec<_> = impatient(data.boxed(), Duration::from_millis(1)).collect().await;
        assert!(
            matches!(&all[..], [Ok(first), Err(error)] if first == "a" && error.message.contains("stalled"))
        );
    }
}
