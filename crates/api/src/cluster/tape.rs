//! A request's body that can be read from its start again, as long as no more than a message has been read of it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;

use crate::extract::MAX_MESSAGE;

pub(super) struct Tape(Arc<Mutex<Reel>>);

struct Reel {
    rest: Body,
    /// What has been read. Absent once that is too much, or cannot be needed again.
    read: Option<Vec<u8>>,
    /// Only the last to be made may read.
    players: usize,
}

struct Player {
    reel: Arc<Mutex<Reel>>,
    number: usize,
    start: Bytes,
    records: bool,
}

impl Tape {
    pub(super) fn new(rest: Body) -> Self {
        Self(Arc::new(Reel { rest, read: Some(Vec::new()), players: 0 }.into()))
    }

    pub(super) fn is_whole(&self) -> bool {
        self.0.lock().read.is_some()
    }

    /// It must be whole.
    pub(super) fn play(&self) -> Body {
        self.player(true)
    }

    /// The same for the last time, unless nothing is read of it.
    pub(super) fn play_out(&self) -> Body {
        self.player(false)
    }

    fn player(&self, records: bool) -> Body {
        let mut reel = self.0.lock();
        reel.players += 1;
        let start = reel.read.clone().unwrap_or_default().into();
        Body::new(Player { reel: self.0.clone(), number: reel.players, start, records })
    }
}

impl Drop for Tape {
    fn drop(&mut self) {
        self.0.lock().read = None;
    }
}

impl hyper::body::Body for Player {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if !self.start.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start)))));
        }
        let mut reel = self.reel.lock();
        if reel.players != self.number {
            return Poll::Ready(Some(Err(axum::Error::new("the request has gone to another node"))));
        }
        let frame = ready!(Pin::new(&mut reel.rest).poll_frame(cx));
        match (frame.as_ref().map(|frame| frame.as_ref().map(Frame::data_ref)), &mut reel.read) {
            (Some(Ok(Some(data))), Some(read)) if self.records && read.len() + data.len() <= MAX_MESSAGE => {
                read.extend_from_slice(data)
            }
            (None | Some(Ok(None)), _) => {}
            // After an error too, or the part would pass for the whole.
            (_, read) => *read = None,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.start.is_empty() && self.reel.lock().rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.reel.lock().rest.size_hint().exact();
        rest.map_or_else(SizeHint::new, |rest| SizeHint::with_exact(rest + self.start.len() as u64))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use http_body_util::BodyExt;

    use super::*;

    fn tape(chunks: Vec<Result<Vec<u8>, &'static str>>) -> Tape {
        Tape::new(Body::from_stream(stream::iter(chunks)))
    }

    #[tokio::test]
    async fn body_that_was_read_in_part_is_whole_for_the_next_reader_alone() {
        let tape = tape(vec![Ok("ab".into()), Ok("cd".into()), Ok("ef".into())]);
        let mut first = tape.play();
        first.frame().await.unwrap().unwrap();
        let second = tape.play();
        assert!(first.frame().await.unwrap().is_err());
        drop(tape);
        assert_eq!(second.collect().await.unwrap().to_bytes(), "abcdef");
    }

    #[tokio::test]
    async fn body_that_is_long_or_has_failed_cannot_be_read_again() {
        for last in [Ok(vec![0]), Err("cut")] {
            let tape = tape(vec![Ok(vec![0; MAX_MESSAGE]), last]);
            let mut body = tape.play();
            body.frame().await;
            assert!(tape.is_whole());
            body.frame().await;
            assert!(!tape.is_whole());
        }
    }
}
