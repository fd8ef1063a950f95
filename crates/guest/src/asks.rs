//! What programs inside ask of the server. Each connects to the guest's socket, sends an [`Ask`] and reads the reply.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use hibernal_protocol::{Ask, Channel, Failure, FailureKind, MAX_CHECKPOINT, Reply, frame};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::{Notify, Semaphore, oneshot};

use crate::session::reply;

const MOST_WAITING: usize = 64;
/// JSON can take six bytes for one.
const MAX_ASK: u64 = 7 * MAX_CHECKPOINT as u64;

pub(crate) struct Asks {
    /// They stay through the loss of a connection, so that the next server answers them.
    waiting: RefCell<VecDeque<(Ask, oneshot::Sender<Reply<String>>)>>,
    arrived: Notify,
    places: Arc<Semaphore>,
}

impl Default for Asks {
    fn default() -> Self {
        Self {
            waiting: RefCell::default(),
            arrived: Notify::new(),
            places: Semaphore::new(MOST_WAITING).into(),
        }
    }
}

impl Asks {
    pub(crate) fn accept(self: &Rc<Self>, mut socket: UnixStream) {
        let (asks, place) = (self.clone(), self.places.clone().try_acquire_owned());
        tokio::task::spawn_local(async move {
            let answer = async {
                let full = |_| {
                    Failure::new(
                        FailureKind::Exhausted,
                        format!("{MOST_WAITING} requests are waiting already"),
                    )
                };
                place.as_ref().map_err(full)?;
                let (ask, (done, answer)) =
                    (frame::receive(&mut (&mut socket).take(MAX_ASK)).await?, oneshot::channel());
                asks.waiting.borrow_mut().push_back((ask, done));
                asks.arrived.notify_waiters();
                answer.await.map_err(std::io::Error::other)?
            };
            let answer: Reply<String> = answer.await;
            drop(frame::send(&mut socket, &answer).await);
        });
    }

    pub(crate) async fn relay(&self, channel: &mut Channel) -> Reply<()> {
        while self.waiting.borrow().is_empty() {
            self.arrived.notified().await;
        }
        let ask = self.waiting.borrow()[0].0.clone();
        // One save serves all who wait for one now. Those that come later may have written after it has begun.
        let count = self.waiting.borrow().iter().take_while(|(other, _)| *other == Ask::Save).count().max(1);
        reply(channel, ask).await?;
        let answer: Reply<String> = frame::receive(channel).await?;
        self.waiting.borrow_mut().drain(..count).for_each(|(_, done)| drop(done.send(answer.clone())));
        reply(channel, ()).await
    }
}
