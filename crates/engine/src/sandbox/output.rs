//! A command's output: as it comes from the guest, and as it is kept.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use hibernal_protocol::frame::{self, Frame};
use hibernal_protocol::{Attached, Exit, Notice, Request, Selector, Until};
use jiff::Timestamp;

use crate::admission::require;
use crate::guest::{Call, Guest};
use crate::model::{KeptOutput, Outcome};
use crate::{ErrorKind, Result};

const KEPT_BYTES: u64 = 256 << 10;
/// More than a guest keeps.
const MOST_PIECES: usize = 4096;

/// A view of a command's output. The command goes on if this is dropped, and waits if it is not read.
pub struct Attachment {
    pub id: String,
    pub pid: u32,
    /// Set if the command had already ended.
    pub exit: Option<Exit>,
    /// Set if an earlier request with the same key had started it.
    pub retry: Option<Retry>,
    /// Ends with `Exited`, `Interrupted` or an error, unless only the output so far was asked for.
    pub output: BoxStream<'static, Result<Output>>,
}

impl std::fmt::Debug for Attachment {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Attachment").field("id", &self.id).finish_non_exhaustive()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Retry {
    Attached,
    Replayed,
    /// It ran, and the disk has since gone back to a time before it ended.
    RolledBack,
}

impl Retry {
    pub const ROLLED_BACK: &str =
        "this command ran earlier and was not run again, but its files were rolled back since";
}

#[derive(Debug)]
pub enum Output {
    /// Offsets count the bytes of all streams together.
    Data {
        stream: frame::Stream,
        offset: u64,
        data: Bytes,
    },
    Lost {
        offset: u64,
        length: u64,
    },
    Exited(Exit),
    /// The sandbox stopped first, and the command's last output may be missing.
    Interrupted(Timestamp),
}

/// A stretch of a command's output, which ends with a whole character unless the command has ended.
#[derive(Debug, Default)]
pub struct Transcript {
    /// Later than was asked for if some is no longer kept.
    pub start: u64,
    pub data: Vec<u8>,
    pub outcome: Option<crate::model::Outcome>,
}

impl Transcript {
    pub(super) async fn of(mut output: BoxStream<'static, Result<Output>>, start: u64) -> Result<Self> {
        let mut all = Self { start, ..Self::default() };
        while let Some(next) = output.try_next().await? {
            match next {
                // The guest is not trusted to keep to what it can hold.
                Output::Data { .. } if all.data.len() as u64 > 16 * KEPT_BYTES => break,
                Output::Data { data, .. } => all.data.extend(data),
                Output::Lost { offset, length } => {
                    all = Self { start: offset.saturating_add(length), ..Self::default() }
                }
                Output::Exited(exit) => all.outcome = Some(crate::model::Outcome::Ended(exit)),
                Output::Interrupted(at) => all.outcome = Some(crate::model::Outcome::Interrupted { at }),
            }
        }
        if all.outcome.is_none() {
            all.cut_at(all.data.len());
        }
        Ok(all)
    }

    /// Keeps at most so many bytes, and no part of a character.
    pub fn cut_at(&mut self, length: usize) {
        self.data.truncate(length);
        let last = self.data.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_begun = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        self.data.truncate(self.data.len() - if is_begun { last.len() } else { 0 });
    }

    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.data.len() as u64)
    }
}

/// It ends with the connection.
pub(crate) async fn attachment(mut call: Call) -> Result<Attachment> {
    let Attached { id, pid, offset, exit, .. } = call.reply().await?;
    Ok(Attachment { id, pid, exit, retry: None, output: relay(call, offset, |_| async { None }) })
}

/// Where the connection is lost, `again` may give a new call that goes on from an offset.
pub(super) fn relay<F: Future<Output = Option<Call>> + Send>(
    call: Call,
    offset: u64,
    again: impl Fn(u64) -> F + Send + Sync + 'static,
) -> BoxStream<'static, Result<Output>> {
    let output = stream::try_unfold(Some((call, offset, again)), |state| async move {
        let Some((mut call, offset, again)) = state else { return Ok(None) };
        let (length, output) = loop {
            match call.frame().await {
                Ok(Frame::Data(stream, data)) => {
                    break (data.len() as u64, Output::Data { stream, offset, data });
                }
                Ok(Frame::Message(Notice::Lost(length))) => break (length, Output::Lost { offset, length }),
                Ok(Frame::Message(Notice::Current)) => return Ok(None),
                Ok(Frame::Message(Notice::Exited(exit))) => return Ok(Some((Output::Exited(exit), None))),
                Err(error) if error.kind == ErrorKind::Interrupted => {
                    call = again(offset).await.ok_or(error)?
                }
                Err(error) => return Err(error),
            }
        };
        Ok(Some((output, Some((call, offset.saturating_add(length), again)))))
    });
    output.boxed()
}

/// The last of a command's output up to `end`.
pub(super) async fn fetch(guest: &Guest, id: &str, end: u64) -> Result<KeptOutput> {
    let (command, start) = (Selector::Id(id.into()), end.saturating_sub(KEPT_BYTES));
    let call = guest.begin(&Request::Attach { command, offset: Some(start), until: Until::Now }).await?;
    let mut output = attachment(call).await?.output.take(MOST_PIECES);
    let mut pieces = Vec::<(u64, frame::Stream, Vec<u8>)>::new();
    while let Some(next) = output.try_next().await? {
        let Output::Data { stream, offset, data } = next else { continue };
        let Some(room @ 1..) = end.checked_sub(offset).filter(|_| offset >= start) else { break };
        let data = &data[..data.len().min(room as usize)];
        match pieces.last_mut() {
            Some((at, same, last)) if *same == stream && *at + last.len() as u64 == offset => {
                last.extend(data)
            }
            _ => pieces.push((offset, stream, data.into())),
        }
    }
    let encode = |(offset, stream, data)| (offset, stream, BASE64_STANDARD.encode(data));
    Ok(KeptOutput { end, pieces: pieces.into_iter().map(encode).collect() })
}

/// Only the last `bytes`.
pub(super) fn tail(KeptOutput { end, pieces }: KeptOutput, bytes: u64) -> Result<KeptOutput> {
    let mut kept = Vec::new();
    for (start, stream, text) in pieces {
        let data = BASE64_STANDARD.decode(text).map_err(anyhow::Error::from)?;
        let skipped = end.saturating_sub(bytes).saturating_sub(start);
        let rest = data.get(skipped as usize..).filter(|rest| !rest.is_empty());
        kept.extend(rest.map(|rest| (start + skipped, stream, BASE64_STANDARD.encode(rest))));
    }
    Ok(KeptOutput { end, pieces: kept })
}

/// From an offset, or else only the outcome.
pub(super) fn replay(
    kept: KeptOutput,
    from: Option<u64>,
    outcome: Outcome,
) -> Result<BoxStream<'static, Result<Output>>> {
    let (KeptOutput { end, pieces }, mut output) = (kept, Vec::new());
    let mut offset = from.unwrap_or(end);
    // A listener may have had more of an interrupted command than was kept.
    require(offset <= end || matches!(outcome, Outcome::Interrupted { .. }), || {
        format!("offset {offset} is past the end of the output, which is at {end}")
    })?;
    for (start, stream, text) in pieces {
        let data = Bytes::from(BASE64_STANDARD.decode(text).map_err(anyhow::Error::from)?);
        output.extend((offset < start).then(|| Output::Lost { offset, length: start - offset }));
        offset = offset.max(start);
        let data = data.slice(data.len().min((offset - start) as usize)..);
        let length = data.len() as u64;
        output.extend((length > 0).then_some(Output::Data { stream, offset, data }));
        offset += length;
    }
    output.extend((offset < end).then(|| Output::Lost { offset, length: end - offset }));
    output.push(match outcome {
        Outcome::Ended(exit) => Output::Exited(exit),
        Outcome::Interrupted { at } => Output::Interrupted(at),
    });
    Ok(stream::iter(output).map(Ok).boxed())
}

#[cfg(test)]
mod tests {
    use hibernal_fuzz::Unstructured;
    use hibernal_protocol::Reply;
    use hibernal_protocol::channel::Acceptor;
    use tokio::io::AsyncWriteExt;

    use super::*;

    /// Near the places at which sums overflow or limits apply.
    fn number(script: &mut Unstructured) -> hibernal_fuzz::Result<u64> {
        let near = *script.choose(&[0, 0, KEPT_BYTES - 128, 1 << 63, u64::MAX - 255])?;
        Ok(near + u64::from(script.arbitrary::<u8>()?))
    }

    /// A guest that answers its first call as the script says.
    async fn liar(script: &mut Unstructured<'_>) -> hibernal_fuzz::Result<Guest> {
        let (mut answer, offset) = (Vec::new(), number(script)?);
        let attached = Attached { id: String::new(), pid: 1, offset, operation: None, exit: None };
        frame::send(&mut answer, &Reply::Ok(attached)).await.unwrap();
        while script.ratio(7, 8)? && !script.is_empty() {
            let stream = *script.choose(&[frame::Stream::Main, frame::Stream::Stderr])?;
            match script.choose(&[0, 1, 100, 100, KEPT_BYTES as usize])? {
                0 => frame::send(&mut answer, &Notice::Lost(number(script)?)).await.unwrap(),
                length => frame::send_data(&mut answer, stream, &vec![0xe2; *length]).await.unwrap(),
            }
        }
        frame::send(&mut answer, &Notice::Current).await.unwrap();
        let (ours, theirs) = tokio::io::duplex(1 << 20);
        tokio::spawn(async move {
            let mut acceptor = Acceptor::new(theirs).await.unwrap();
            let mut call = acceptor.accept().await.unwrap();
            tokio::join!(acceptor.accept(), call.write_all(&answer)).1.unwrap_or_default();
        });
        Ok(Guest::over(ours).await.unwrap())
    }

    async fn keep_and_replay(mut script: Unstructured<'_>) -> hibernal_fuzz::Result<()> {
        let (end, from, last) = (number(&mut script)?, number(&mut script)?, number(&mut script)?);
        let kept = fetch(&liar(&mut script).await?, "command", end).await.unwrap();
        let (mut offset, mut bytes, outcome) =
            (from.min(end), 0, Outcome::Interrupted { at: Timestamp::MIN });
        let mut output = replay(tail(kept, last).unwrap(), Some(offset), outcome).unwrap();
        while let Some(next) = output.try_next().await.unwrap() {
            let (at, length) = match next {
                Output::Data { offset, data, .. } => {
                    bytes += data.len() as u64;
                    (offset, data.len() as u64)
                }
                Output::Lost { offset, length } => (offset, length),
                Output::Exited(_) | Output::Interrupted(_) => (end, 0),
            };
            assert_eq!(at, offset, "what is replayed has no gap and no overlap");
            offset += length;
        }
        assert!(offset == end && bytes <= KEPT_BYTES.min(last));
        Ok(())
    }

    #[test]
    fn fuzz_output_of_a_guest_that_lies() {
        hibernal_fuzz::check(&[], |input| {
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            _ = runtime.block_on(keep_and_replay(Unstructured::new(input)));
        });
    }

    #[test]
    fn tail_keeps_the_last_bytes_at_their_offsets() {
        let piece = |offset, stream, text: &str| (offset, stream, BASE64_STANDARD.encode(text));
        let (main, other) = (frame::Stream::Main, frame::Stream::Stderr);
        let pieces = vec![piece(2, main, "ab"), piece(4, other, "cde"), piece(7, main, "f")];
        let kept = tail(KeptOutput { end: 8, pieces }, 3).unwrap();
        assert_eq!((kept.end, kept.pieces), (8, vec![piece(5, other, "de"), piece(7, main, "f")]));
    }
}
