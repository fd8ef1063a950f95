//! The server's end of the [line](hibernal_protocol::line), and the pipe to which a jail complains.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use hibernal_protocol::Reply;
use hibernal_protocol::frame::{self, CHUNK, Frame, HEADER, Stream};
use hibernal_protocol::line::{ATOMIC, FromGuest, Order, ToGuest};
use parking_lot::Mutex;
use rustix::fs::{CWD, FileType, Mode};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::pipe::{OpenOptions, Receiver, Sender};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::container::ROOT_ID;

/// The first two are named as QEMU expects, and for how the guest sees them.
pub(super) const INPUT: &str = "line.in";
pub(super) const OUTPUT: &str = "line.out";
pub(super) const LOG: &str = "log";
const FIRST_NUDGE: Duration = Duration::from_millis(10);
const KEPT_LOG: usize = 16 << 10;
/// So that a console that is flooded costs the server little.
const LOG_PAUSE: Duration = Duration::from_millis(20);

pub(super) fn make(directory: &Path) -> Result<()> {
    for name in [INPUT, OUTPUT, LOG] {
        rustix::fs::mknodat(CWD, directory.join(name), FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
        std::os::unix::fs::chown(directory.join(name), Some(ROOT_ID), Some(ROOT_ID))?;
    }
    Ok(())
}

#[derive(Debug)]
pub(super) struct Line {
    shared: Arc<Shared>,
    outbox: mpsc::Sender<Frame<ToGuest>>,
    /// Copies from the connection that is open.
    relay: tokio::sync::Mutex<Option<tokio::task::JoinHandle<()>>>,
    /// It starts anywhere, so that no answer to an earlier server is taken for one to this.
    next_number: AtomicU64,
    _tasks: JoinSet<()>,
}

#[derive(Debug)]
struct Shared {
    is_greeted: watch::Sender<bool>,
    /// The connection that the guest has yet to accept.
    opening: Mutex<Option<(u64, OwnedWriteHalf)>>,
    /// `None` once the guest has sent nonsense.
    orders: Mutex<Option<HashMap<u64, oneshot::Sender<Reply<()>>>>>,
    log_pipe: Receiver,
    log: Mutex<Vec<u8>>,
}

impl Line {
    pub(super) fn open(directory: &Path) -> Result<Self> {
        // Each is opened for both, so that neither side ever finds the other gone.
        let mut options = OpenOptions::new();
        options.read_write(true);
        let (input, output) =
            (options.open_sender(directory.join(INPUT))?, options.open_receiver(directory.join(OUTPUT))?);
        let shared = Arc::new(Shared {
            is_greeted: watch::Sender::new(false),
            opening: Mutex::default(),
            orders: Some(HashMap::new()).into(),
            log_pipe: options.open_receiver(directory.join(LOG))?,
            log: Mutex::default(),
        });
        let ((outbox, queue), greeting, mut tasks) =
            (mpsc::channel(32), rand::random::<u64>() >> 1, JoinSet::new());
        outbox.try_send(Frame::Message(ToGuest::Greet(greeting)))?;
        tasks.spawn(async move { drop(write(queue, input).await) });
        tasks.spawn(nudge(shared.is_greeted.subscribe(), outbox.clone()));
        let (reader, logger) = (shared.clone(), shared.clone());
        tasks.spawn(async move {
            drop(reader.read(BufReader::with_capacity(CHUNK, output), greeting).await);
            (*reader.orders.lock(), *reader.opening.lock()) = (None, None);
        });
        tasks.spawn(async move {
            while logger.log_pipe.readable().await.is_ok() {
                logger.collect_log();
                tokio::time::sleep(LOG_PAUSE).await;
            }
        });
        Ok(Self { shared, outbox, relay: None.into(), next_number: greeting.into(), _tasks: tasks })
    }

    pub(super) async fn greeted(&self) {
        drop(self.shared.is_greeted.subscribe().wait_for(|is_greeted| *is_greeted).await);
    }

    /// Whether the guest has sent what no guest of Hibernal's would.
    pub(super) fn is_broken(&self) -> bool {
        self.shared.orders.lock().is_none()
    }

    fn number(&self) -> u64 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }

    /// It does not wait for the guest, which drops any earlier connection.
    pub(super) async fn connect(&self) -> Result<UnixStream> {
        let mut relay = self.relay.lock().await;
        if let Some(last) = relay.take() {
            last.abort();
            drop(last.await);
        }
        self.shared.orders.lock().as_ref().context("the guest has broken its line")?;
        let ((ours, theirs), number) = (UnixStream::pair()?, self.number());
        let (from, to) = ours.into_split();
        *self.shared.opening.lock() = Some((number, to));
        *relay = Some(tokio::spawn(relay_from(from, number, self.outbox.clone())));
        Ok(theirs)
    }

    /// The guest has let go of its connection by the time that it has obeyed a later order.
    pub(super) async fn hang_up(&self) -> Result<()> {
        let mut relay = self.relay.lock().await;
        if let Some(last) = relay.take() {
            last.abort();
            drop(last.await);
        }
        Ok(self.outbox.send(Frame::Message(ToGuest::Close)).await?)
    }

    /// It waits for as long as the guest takes.
    pub(super) async fn order(&self, order: Order) -> Result<()> {
        let (number, (done, answer)) = (self.number(), oneshot::channel());
        if let Some(orders) = &mut *self.shared.orders.lock() {
            orders.retain(|_, waiting| !waiting.is_closed());
            orders.insert(number, done);
        } else {
            drop(done);
        }
        self.outbox.send(Frame::Message(ToGuest::Order(number, order))).await?;
        let answer = answer.await.ok().context("the guest has broken its line")?;
        answer.map_err(|failure| anyhow!("{:.400}", failure.message))
    }

    /// The last of what the jail has written to its console and its standard error.
    pub(super) fn log(&self) -> String {
        self.shared.collect_log();
        String::from_utf8_lossy(&self.shared.log.lock()).into()
    }
}

impl Shared {
    async fn read(&self, mut output: BufReader<Receiver>, greeting: u64) -> std::io::Result<()> {
        let (mut expected, mut seen) = (Vec::new(), Vec::new());
        frame::send(&mut expected, &FromGuest::Greeted(greeting)).await?;
        while !seen.ends_with(&expected) {
            if seen.len() >= ATOMIC {
                seen.drain(..ATOMIC - expected.len());
            }
            seen.push(output.read_u8().await?);
        }
        self.is_greeted.send_replace(true);
        let mut open: Option<(u64, OwnedWriteHalf)> = None;
        loop {
            match frame::next(&mut output).await? {
                Frame::Data(_, data) => {
                    if let Some((_, to)) = &mut open
                        && to.write_all(&data).await.is_err()
                    {
                        open = None;
                    }
                }
                Frame::Message(FromGuest::Opened(number)) => {
                    open = self.opening.lock().take_if(|(own, _)| *own == number)
                }
                Frame::Message(FromGuest::Closed(number)) => drop(open.take_if(|(own, _)| *own == number)),
                Frame::Message(FromGuest::Done(number, answer)) => {
                    let waiting = self.orders.lock().as_mut().and_then(|orders| orders.remove(&number));
                    drop(waiting.map(|waiting| waiting.send(answer)));
                }
                Frame::Message(FromGuest::Greeted(_)) => {}
            }
        }
    }

    fn collect_log(&self) {
        let (mut log, mut buffer) = (self.log.lock(), vec![0; 64 << 10]);
        // What the runtime has last heard of the pipe may be out of date.
        let length = rustix::io::read(&self.log_pipe, &mut buffer).unwrap_or_default();
        log.extend(&buffer[..length]);
        let length = self.log_pipe.try_read(&mut buffer).unwrap_or_default();
        log.extend(&buffer[..length]);
        let excess = log.len().saturating_sub(KEPT_LOG);
        log.drain(..excess);
    }
}

/// Ever more seldom, so that the pipe of a guest that is frozen does not fill.
async fn nudge(mut is_greeted: watch::Receiver<bool>, outbox: mpsc::Sender<Frame<ToGuest>>) {
    let began = Instant::now();
    while timeout(FIRST_NUDGE.max(began.elapsed() / 16), is_greeted.changed()).await.is_err() {
        drop(outbox.try_send(Frame::Message(ToGuest::Nudge)));
    }
}

async fn write(mut queue: mpsc::Receiver<Frame<ToGuest>>, mut input: Sender) -> std::io::Result<()> {
    while let Some(next) = queue.recv().await {
        match next {
            Frame::Message(message) => frame::send(&mut input, &message).await?,
            Frame::Data(stream, data) => {
                for part in data.chunks(ATOMIC - HEADER) {
                    frame::send_data(&mut input, stream, part).await?;
                }
            }
        }
    }
    Ok(())
}

async fn relay_from(mut from: OwnedReadHalf, number: u64, outbox: mpsc::Sender<Frame<ToGuest>>) {
    let (mut next, mut data) = (Frame::Message(ToGuest::Open(number)), Vec::with_capacity(CHUNK));
    while outbox.send(next).await.is_ok() {
        data.clear();
        let Ok(1..) = from.read_buf(&mut data).await else { break };
        next = Frame::Data(Stream::Main, data.clone().into());
    }
    drop(outbox.send(Frame::Message(ToGuest::Close)).await);
}
