//! One command, and what callers can do with it.

use std::cell::{Cell, RefCell};
use std::io::ErrorKind;
use std::rc::Rc;
use std::time::Duration;

use hibernal_protocol::frame::{self, Frame};
use hibernal_protocol::{
    Attached, Channel, CommandInfo, Control, End, Exit, ExitStatus, Failure, FailureKind, Notice, Reply,
    Scope, Until,
};
use rustix::process::{Pid, Signal};
use tokio::sync::{Mutex, Notify, watch};

use super::output::{Log, Next};
use super::stdio::Endpoint;
use super::tree;
use crate::session::reply;

/// The waits before a kill of the tree is repeated, while anything is left of it.
const KILL_AGAIN: [Duration; 3] =
    [Duration::from_millis(50), Duration::from_millis(250), Duration::from_secs(2)];

pub(crate) struct Command {
    pub(super) info: RefCell<CommandInfo>,
    pub(super) log: RefCell<Log>,
    /// Fires when the log or the progress has changed.
    pub(super) changed: Notify,
    /// Fires when a listener has moved on or left.
    pub(super) consumed: Notify,
    pub(super) progress: Cell<Progress>,
    pub(super) orphan_status: watch::Sender<Option<ExitStatus>>,
    /// Absent once nothing descends from the command.
    pub(super) tree: Cell<Option<tree::Root>>,
    pub(super) input: RefCell<Option<Rc<Endpoint>>>,
    terminal: bool,
    /// Keeps the writes of two callers apart.
    feeding: Mutex<()>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    /// The length of the output when the process ended.
    pub(super) exited_at: Option<u64>,
    pub(super) closed: bool,
    pub(super) signalled: bool,
}

fn invalid(message: &str) -> Failure {
    Failure::new(FailureKind::Invalid, message)
}

impl Command {
    pub(super) fn new(info: CommandInfo, shepherd: Pid, input: Option<Rc<Endpoint>>, terminal: bool) -> Self {
        Self {
            info: RefCell::new(info),
            log: RefCell::default(),
            changed: Notify::new(),
            consumed: Notify::new(),
            progress: Cell::default(),
            orphan_status: watch::Sender::default(),
            tree: Cell::new(Some(tree::Root::Shepherd(shepherd))),
            input: RefCell::new(input),
            terminal,
            feeding: Mutex::default(),
        }
    }

    pub(super) fn exit(&self) -> Option<Exit> {
        self.info.borrow().exit
    }

    pub(super) fn lose_shepherd(&self) {
        self.tree.set(Pid::from_raw(self.info.borrow().pid as i32).map(tree::Root::Session));
    }

    pub(super) fn is_finished(&self) -> bool {
        self.exit().is_some() && self.progress.get().closed
    }

    pub(super) fn advance(&self, change: impl FnOnce(&mut Progress)) {
        let mut progress = self.progress.get();
        change(&mut progress);
        self.progress.set(progress);
        self.changed.notify_waiters();
    }

    pub(super) fn weight(&self) -> usize {
        let info = self.info.borrow();
        let env = info.env.iter().flat_map(|(name, value)| [name, value]);
        self.log.borrow().weight() + info.argv.iter().chain(env).map(String::len).sum::<usize>()
    }

    /// Frees what is large in a finished command.
    pub(super) fn shed(&self) {
        self.log.borrow_mut().shed();
        let mut info = self.info.borrow_mut();
        info.env.clear();
        info.argv.truncate(16);
        for argument in &mut info.argv {
            *argument = argument[..argument.floor_char_boundary(256)].into();
        }
    }

    pub(crate) fn listen(self: Rc<Self>, offset: Option<u64>) -> Reply<Listener> {
        let end = self.log.borrow().end();
        let offset = offset.unwrap_or(end);
        if offset > end {
            return Err(invalid(&format!(
                "offset {offset} is past the end of the output, which is at {end}"
            )));
        }
        let position = Rc::new(Cell::new(offset));
        self.log.borrow_mut().add_reader(&position);
        Ok(Listener { command: self, position })
    }

    pub(crate) async fn feed(&self, channel: &mut Channel, terminal: Option<bool>) -> Reply<()> {
        match terminal {
            Some(true) if !self.terminal => return Err(invalid("the command has no terminal")),
            Some(false) if self.terminal => return Err(invalid("the command reads a terminal, not stdin")),
            _ => {}
        }
        self.open_input()?;
        while let Frame::Data(_, data) = frame::next::<End>(channel).await? {
            let write = async {
                let _turn = self.feeding.lock().await;
                self.open_input()?.write_all(&data).await.map_err(|error| match error.kind() {
                    ErrorKind::BrokenPipe => invalid("the command has closed its stdin"),
                    _ => Failure::io("write to the command", error),
                })
            };
            tokio::select! {
                result = write => result?,
                () = channel.hung_up() => break,
            }
        }
        Ok(())
    }

    fn open_input(&self) -> Reply<Rc<Endpoint>> {
        self.require_unfinished()?;
        self.input.borrow().clone().ok_or_else(|| invalid("the command's stdin is not enabled, or is closed"))
    }

    fn require_unfinished(&self) -> Reply<()> {
        match self.is_finished() {
            true => Err(self.ended()),
            false => Ok(()),
        }
    }

    fn ended(&self) -> Failure {
        Failure::new(FailureKind::NotFound, format!("process with pid {} has ended", self.info.borrow().pid))
    }

    pub(crate) fn control(self: &Rc<Self>, action: Control) -> Reply<()> {
        match action {
            Control::Signal { signal, scope } => {
                let signal = Signal::from_named_raw(signal).ok_or_else(|| invalid("no such signal"))?;
                self.signal(signal, scope)
            }
            Control::Resize(size) if self.terminal => Ok(self.open_input()?.resize(size)?),
            Control::Resize(_) => Err(invalid("the command has no terminal")),
            Control::CloseInput if self.terminal => {
                Err(invalid("a terminal cannot be closed; send it Ctrl+D"))
            }
            Control::CloseInput => {
                self.require_unfinished()?;
                self.input.take();
                Ok(())
            }
        }
    }

    pub(super) fn signal(self: &Rc<Self>, signal: Signal, scope: Scope) -> Reply<()> {
        if let (Scope::Tree, Some(root)) = (scope, self.tree.get()) {
            tree::signal_descendants(root, signal);
            if signal == Signal::KILL {
                tokio::task::spawn_local(self.clone().kill_latecomers());
            }
        } else if let (None, Some(pid)) = (self.exit(), Pid::from_raw(self.info.borrow().pid as i32)) {
            // It may have ended this instant, which serves the caller as well.
            let _ = rustix::process::kill_process(pid, signal);
        } else if self.progress.get().closed || self.progress.get().signalled {
            return Err(self.ended());
        }
        self.advance(|progress| progress.signalled = true);
        Ok(())
    }

    /// Under gVisor a signal does not cancel a fork that is under way, whose child may show only after the kill.
    async fn kill_latecomers(self: Rc<Self>) {
        for wait in KILL_AGAIN {
            tokio::time::sleep(wait).await;
            let Some(root @ tree::Root::Shepherd(_)) = self.tree.get() else { return };
            tree::signal_descendants(root, Signal::KILL);
        }
    }
}

/// Holds the command's output back until it has been sent.
pub(crate) struct Listener {
    command: Rc<Command>,
    position: Rc<Cell<u64>>,
}

impl Listener {
    pub(crate) async fn serve(self, channel: &mut Channel, until: Until) -> Reply<()> {
        let command = &self.command;
        let attached = {
            let info = command.info.borrow();
            let (id, operation) = (info.id.clone(), info.operation.clone());
            Attached { id, pid: info.pid, offset: self.position.get(), operation, exit: info.exit }
        };
        let stop_at = (until == Until::Now && attached.exit.is_none()).then(|| command.log.borrow().end());
        reply(channel, attached).await?;
        loop {
            if stop_at.is_some_and(|end| self.position.get() >= end) {
                return Ok(frame::send(channel, &Notice::Current).await?);
            }
            if let Some(exit) = self.due_exit(until) {
                return Ok(frame::send(channel, &Notice::Exited(exit)).await?);
            }
            let next = command.log.borrow().next(self.position.get());
            let length = match next {
                Next::Data(stream, data) => {
                    frame::send_data(channel, stream, &data).await.map(|()| data.len() as u64)?
                }
                Next::Lost(length) => frame::send(channel, &Notice::Lost(length)).await.map(|()| length)?,
                Next::Nothing => tokio::select! {
                    () = command.changed.notified() => continue,
                    () = channel.hung_up() => return Ok(()),
                },
            };
            self.position.update(|position| position + length);
            command.consumed.notify_waiters();
        }
    }

    fn due_exit(&self, until: Until) -> Option<Exit> {
        let progress = self.command.progress.get();
        let exited_at = progress.exited_at?;
        let last = match until {
            _ if progress.closed => self.command.log.borrow().end(),
            Until::Close if !progress.signalled => return None,
            _ => exited_at,
        };
        self.command.exit().filter(|_| self.position.get() >= last)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.command.consumed.notify_waiters();
    }
}
