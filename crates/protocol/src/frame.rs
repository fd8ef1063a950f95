//! Frames, for async and for blocking streams.
//!
//! ```text
//! | kind: u8 | length: u32, big-endian | payload |      kind 0: a JSON message; 1 to 3: data
//! ```

use std::io::{self, ErrorKind};

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The largest payload that either side accepts.
pub const MAX_PAYLOAD: usize = 4 << 20;
/// Data is sent in frames of at most this size, or of the next where it is not copied.
pub const CHUNK: usize = 64 << 10;
pub const BULK: usize = 128 << 10;
pub const HEADER: usize = 5;

/// Which of a command's outputs a data frame holds. All other data travels as `Main`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Main = 1,
    Stderr = 2,
    Terminal = 3,
}

#[derive(Debug)]
pub enum Frame<M> {
    Message(M),
    Data(Stream, Bytes),
}

impl<M> Frame<M> {
    fn into_message(self) -> io::Result<M> {
        match self {
            Self::Message(message) => Ok(message),
            Self::Data(..) => Err(invalid("data came where a message was due")),
        }
    }
}

fn invalid(message: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, message)
}

fn header(kind: u8, length: usize) -> io::Result<[u8; HEADER]> {
    if length > MAX_PAYLOAD {
        return Err(invalid("a frame is too large to send"));
    }
    let [a, b, c, d] = (length as u32).to_be_bytes();
    Ok([kind, a, b, c, d])
}

fn encode(kind: u8, payload: &[u8]) -> io::Result<Vec<u8>> {
    Ok([&header(kind, payload.len())?, payload].concat())
}

fn payload_length([_, length @ ..]: [u8; HEADER]) -> io::Result<usize> {
    match u32::from_be_bytes(length) as usize {
        length @ ..=MAX_PAYLOAD => Ok(length),
        _ => Err(invalid("a frame is too large to receive")),
    }
}

fn decode<M: DeserializeOwned>(kind: u8, payload: Vec<u8>) -> io::Result<Frame<M>> {
    let stream = match kind {
        0 => {
            let message = serde_json::from_slice(&payload);
            return message.map(Frame::Message).map_err(|error| invalid(&error.to_string()));
        }
        1 => Stream::Main,
        2 => Stream::Stderr,
        3 => Stream::Terminal,
        _ => return Err(invalid("a frame is of no known kind")),
    };
    Ok(Frame::Data(stream, payload.into()))
}

pub async fn send(to: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    to.write_all(&encode(0, &serde_json::to_vec(message)?)?).await
}

pub async fn send_data(to: &mut (impl AsyncWrite + Unpin), stream: Stream, data: &[u8]) -> io::Result<()> {
    for chunk in data.chunks(CHUNK) {
        to.write_all(&encode(stream as u8, chunk)?).await?;
    }
    Ok(())
}

/// Not safe to cancel: a frame may be left half read.
pub async fn next<M: DeserializeOwned>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame<M>> {
    let mut header = [0; HEADER];
    from.read_exact(&mut header).await?;
    rest_of(header, from).await
}

async fn rest_of<M: DeserializeOwned>(
    header: [u8; HEADER],
    from: &mut (impl AsyncRead + Unpin),
) -> io::Result<Frame<M>> {
    let mut payload = vec![0; payload_length(header)?];
    from.read_exact(&mut payload).await?;
    decode(header[0], payload)
}

pub async fn receive<M: DeserializeOwned>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<M> {
    next(from).await?.into_message()
}

/// Data that goes through a channel without being copied.
pub mod bulk {
    use std::io::{self, ErrorKind};

    use bytes::Bytes;
    use serde::de::DeserializeOwned;
    use tokio::io::AsyncReadExt;

    use super::{BULK, Frame, HEADER, Stream, header, payload_length, rest_of};
    use crate::channel::{Incoming, Outgoing};

    pub async fn send_data(to: &mut Outgoing, data: Bytes) -> io::Result<()> {
        for part in data.chunks(BULK) {
            to.send(Bytes::copy_from_slice(&header(Stream::Main as u8, part.len())?)).await?;
            to.send(data.slice_ref(part)).await?;
        }
        Ok(())
    }

    /// Gives data in the pieces in which it arrives.
    #[derive(Debug, Default)]
    pub struct Reader {
        /// Of the frame that has begun.
        left: usize,
    }

    impl Reader {
        pub async fn next<M: DeserializeOwned>(&mut self, from: &mut Incoming) -> io::Result<Frame<M>> {
            while self.left == 0 {
                let mut header = [0; HEADER];
                from.read_exact(&mut header).await?;
                if header[0] != Stream::Main as u8 {
                    return rest_of(header, from).await;
                }
                self.left = payload_length(header)?;
            }
            let data = Some(from.receive(self.left).await?).filter(|data| !data.is_empty());
            let data = data.ok_or(ErrorKind::UnexpectedEof)?;
            self.left -= data.len();
            Ok(Frame::Data(Stream::Main, data))
        }
    }
}

pub mod blocking {
    use std::io::{self, ErrorKind, Read, Write};

    use serde::Serialize;
    use serde::de::DeserializeOwned;

    use super::{CHUNK, Frame, HEADER, Stream, decode, encode, header, payload_length};
    use crate::End;

    pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
        to.write_all(&encode(0, &serde_json::to_vec(message)?)?)
    }

    pub fn send_data(mut to: impl Write, data: &[u8]) -> io::Result<()> {
        data.chunks(CHUNK).try_for_each(|chunk| to.write_all(&encode(Stream::Main as u8, chunk)?))
    }

    /// The caller then sends so many bytes.
    pub fn announce_data(mut to: impl Write, length: usize) -> io::Result<()> {
        to.write_all(&header(Stream::Main as u8, length)?)
    }

    pub fn receive<M: DeserializeOwned>(from: impl Read) -> io::Result<M> {
        next(from)?.into_message()
    }

    pub fn next<M: DeserializeOwned>(mut from: impl Read) -> io::Result<Frame<M>> {
        let mut header = [0; HEADER];
        from.read_exact(&mut header)?;
        rest_of(header, from)
    }

    fn rest_of<M: DeserializeOwned>(header: [u8; HEADER], mut from: impl Read) -> io::Result<Frame<M>> {
        let mut payload = vec![0; payload_length(header)?];
        from.read_exact(&mut payload)?;
        decode(header[0], payload)
    }

    /// The data up to [`End`]. A read fills its buffer, across frames, unless it comes to that.
    #[derive(Debug)]
    pub struct Reader<R> {
        from: R,
        /// Of the frame that has begun, and absent at the end.
        left: Option<usize>,
    }

    impl<R: Read> Reader<R> {
        pub fn new(from: R) -> Self {
            Self { from, left: Some(0) }
        }

        fn fill(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let mut filled = 0;
            while let Some(left) = self.left.filter(|_| filled < buffer.len()) {
                let count = left.min(buffer.len() - filled);
                self.from.read_exact(&mut buffer[filled..][..count])?;
                filled += count;
                self.left = if left == 0 { self.begin_frame()? } else { Some(left - count) };
            }
            Ok(filled)
        }

        fn begin_frame(&mut self) -> io::Result<Option<usize>> {
            let mut header = [0; HEADER];
            self.from.read_exact(&mut header)?;
            match header[0] == Stream::Main as u8 {
                true => payload_length(header).map(Some),
                false => rest_of(header, &mut self.from)?.into_message().map(|End| None),
            }
        }
    }

    impl<R: Read> Read for Reader<R> {
        /// No failure may pass for the end of the data.
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.fill(buffer).map_err(|error| io::Error::new(ErrorKind::BrokenPipe, error))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::task::{Context, Poll, Waker};

    use super::*;
    use crate::channel::Incoming;
    use crate::line::{FromGuest, ToGuest};
    use crate::{Ask, CommandInfo, End, Entry, FailureKind, Notice, Reply, Request};

    fn read(bytes: &[u8]) -> io::Result<Frame<Reply<()>>> {
        blocking::next(bytes)
    }

    #[test]
    fn oversized_length_is_refused_before_the_payload_is_read() {
        let error = read(&[1, 0xff, 0xff, 0xff, 0xff]).unwrap_err();
        assert_eq!(error.to_string(), "a frame is too large to receive");
    }

    #[test]
    fn every_truncation_of_a_frame_is_an_error() {
        let frame = encode(1, b"hello").unwrap();
        assert!(matches!(read(&frame), Ok(Frame::Data(Stream::Main, data)) if data == "hello"));
        for length in 0..frame.len() {
            assert_eq!(read(&frame[..length]).unwrap_err().kind(), ErrorKind::UnexpectedEof);
        }
    }

    fn at_once<T>(work: impl Future<Output = T>) -> T {
        match std::pin::pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(value) => value,
            Poll::Pending => panic!("it waits, though all input is there"),
        }
    }

    /// The data of a transfer that ends as it should.
    fn transfer(mut next: impl FnMut() -> io::Result<Frame<End>>) -> Option<Vec<u8>> {
        let mut all = Vec::new();
        loop {
            match next().ok()? {
                Frame::Data(Stream::Main, data) => all.extend(data),
                Frame::Data(..) => return None,
                Frame::Message(End) => return Some(all),
            }
        }
    }

    #[test]
    fn fuzz_transfers() {
        let mut seed = [b"one".as_slice(), b"", &[7; 70]].map(|data| encode(1, data).unwrap()).concat();
        blocking::send(&mut seed, &End).unwrap();
        hibernal_fuzz::check(&[seed], |input| {
            let mut rest = input;
            let by_frames = transfer(|| blocking::next(&mut rest));
            let (mut reader, mut from) =
                (bulk::Reader::default(), Incoming::cut_after(input.to_vec().into()));
            assert_eq!(transfer(|| at_once(reader.next(&mut from))), by_frames);
            let mut all = Vec::new();
            assert_eq!(blocking::Reader::new(input).read_to_end(&mut all).ok().map(|_| all), by_frames);
        });
    }

    /// Reads all frames with both readers, which must agree, and writes each message out and reads it again.
    fn read_all<M: Serialize + DeserializeOwned + std::fmt::Debug>(input: &[u8]) {
        let (mut one, mut other) = (input, input);
        loop {
            let (frame, same) = (blocking::next::<M>(&mut one), at_once(next::<M>(&mut other)));
            let told =
                |frame: &io::Result<Frame<M>>| format!("{:?}", frame.as_ref().map_err(io::Error::kind));
            assert_eq!(told(&same), told(&frame));
            match frame {
                Ok(Frame::Message(message)) => {
                    let mut again = Vec::new();
                    blocking::send(&mut again, &message).unwrap();
                    assert_eq!(
                        format!("{:?}", blocking::receive::<M>(&again[..]).unwrap()),
                        format!("{message:?}")
                    );
                }
                Ok(Frame::Data(_, data)) => assert!(input[..input.len() - one.len()].ends_with(&data)),
                Err(_) => return,
            }
        }
    }

    #[test]
    fn fuzz_frames() {
        let messages = [
            r#"{"file":{"path":"a","op":{"read":{"offset":1,"length":2}}}}"#,
            r#"{"dial":{"addresses":["::1","127.0.0.1"],"port":80}}"#,
            r#"{"exited":{"status":{"signal":9},"reason":"timed_out","at_ms":1}}"#,
            r#"{"done":[1,{"Err":{"kind":"invalid","message":"m"}}]}"#,
            r#"{"order":[1,{"fit":{"pids":2}}]}"#,
            r#"{"Ok":{"put_checkpoint":{"name":"n","version":1,"document":"d"}}}"#,
            r#"{"Ok":{"id":"i","pid":1,"argv":["a"],"env":{"A":"b"},"user":"u","started_at_ms":1,"revision":1}}"#,
        ];
        let seeds =
            messages.map(|text| [encode(0, text.as_bytes()).unwrap(), encode(2, b"data").unwrap()].concat());
        hibernal_fuzz::check(&seeds, |input| {
            read_all::<Request>(input);
            read_all::<Notice>(input);
            read_all::<FromGuest>(input);
            read_all::<ToGuest>(input);
            read_all::<Reply<Ask>>(input);
            read_all::<Reply<Entry>>(input);
            read_all::<Reply<Option<CommandInfo>>>(input);
        });
    }

    #[test]
    fn message_from_a_newer_peer_still_parses() {
        let frame = encode(0, br#"{"Err":{"kind":"novel","message":"m","extra":1}}"#).unwrap();
        let failure = read(&frame).unwrap().into_message().unwrap().unwrap_err();
        assert_eq!((failure.kind, failure.message.as_str()), (FailureKind::Internal, "m"));
    }
}
