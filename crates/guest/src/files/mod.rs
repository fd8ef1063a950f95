//! File operations. Each runs in a worker of its own, whose frames the guest passes on unread.

mod entry;
mod operations;
mod transfer;
mod watch;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;

use bytes::BytesMut;
use hibernal_protocol::{Channel, End, Failure, FailureKind, FileEvent, FileOp, FileRequest, Reply, frame};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Mutex;

use crate::worker::{Worker, Workers};

const MAX_WATCHERS: usize = 64;

fn spawn(workers: &Rc<Workers>, request: FileRequest) -> Reply<Worker> {
    workers.spawn(&[], |socket| operations::run(socket, request))
}

/// Ends, and with it the worker, when the worker has said all or the server hangs up.
pub(crate) async fn relay(workers: &Rc<Workers>, request: FileRequest, channel: &mut Channel) -> Reply<()> {
    let is_write = matches!(request.op, FileOp::Write(_));
    let mut worker = spawn(workers, request)?;
    // It ends when its socket closes, and has a draft to remove first.
    worker.kill_on_drop = !is_write;
    let ((mut from_worker, mut to_worker), Channel { incoming, outgoing }) = (worker.socket.split(), channel);
    let outward = async {
        let mut buffer = BytesMut::with_capacity(frame::CHUNK);
        while from_worker.read_buf(&mut buffer).await? > 0 {
            outgoing.send(buffer.split().freeze()).await?;
            // Small answers share one buffer.
            if buffer.capacity() < frame::CHUNK / 2 {
                buffer.reserve(frame::BULK);
            }
        }
        io::Result::Ok(())
    };
    let inward = async {
        while let Some(data) = incoming.receive(usize::MAX).await.ok().filter(|data| !data.is_empty()) {
            // A worker that stops reading has a failure to report.
            if to_worker.write_all(&data).await.is_err() {
                std::future::pending().await
            }
        }
    };
    tokio::select! {
        _ = outward => {}
        () = inward => {}
    }
    Ok(())
}

/// Watches whose events are fetched by later calls, and which therefore outlive a connection.
#[derive(Default)]
pub(crate) struct Watchers(RefCell<HashMap<String, Rc<Mutex<Worker>>>>);

impl Watchers {
    pub(crate) async fn create(&self, workers: &Rc<Workers>, id: String, watch: FileRequest) -> Reply<()> {
        if self.0.borrow().len() >= MAX_WATCHERS {
            let message = format!("the sandbox already has {MAX_WATCHERS} watchers; stop one first");
            return Err(Failure::new(FailureKind::Exhausted, message));
        }
        let mut worker = spawn(workers, watch)?;
        frame::receive::<Reply<()>>(&mut worker.socket).await??;
        self.0.borrow_mut().insert(id, Rc::new(Mutex::new(worker)));
        Ok(())
    }

    pub(crate) async fn drain(&self, id: &str) -> Reply<Vec<FileEvent>> {
        let worker = self.0.borrow().get(id).cloned().ok_or_else(|| unknown(id))?;
        // In a task of its own, so that a caller who hangs up cannot leave half an answer in the socket.
        let exchange = tokio::task::spawn_local(async move {
            let socket = &mut worker.lock().await.socket;
            frame::send(socket, &End).await?;
            frame::receive::<Reply<_>>(socket).await?
        });
        exchange.await.map_err(io::Error::other)?
    }

    pub(crate) fn remove(&self, id: &str) -> Reply<()> {
        self.0.borrow_mut().remove(id).map(drop).ok_or_else(|| unknown(id))
    }
}

fn unknown(id: &str) -> Failure {
    Failure::new(FailureKind::NotFound, format!("watcher {id:?} not found"))
}

/// Words an I/O error as "cannot `verb` `path`".
fn failed<E: Into<io::Error>>(verb: &str, path: &std::path::Path) -> impl Fn(E) -> Failure {
    move |error| Failure::io(format_args!("{verb} {path:?}"), error)
}

fn invalid(path: &std::path::Path, complaint: &str) -> Failure {
    Failure::new(FailureKind::Invalid, format!("path {path:?} {complaint}"))
}
