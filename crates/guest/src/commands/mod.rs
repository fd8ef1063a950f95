//! The commands that the guest remembers.

mod command;
mod output;
mod shepherd;
mod stdio;
mod supervisor;
mod tree;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use hibernal_protocol::{
    Activity, Channel, CommandInfo, ExitStatus, Failure, FailureKind, MAX_OPEN_COMMANDS, Reply, Selector,
};
use rustix::process::{Pid, WaitStatus};
use tokio::sync::watch;

use self::command::Command;
pub(crate) use self::supervisor::start;
use crate::session::reply;

/// Finished commands are forgotten, oldest first, beyond this number or this many bytes.
const KEPT_COMMANDS: usize = 1024;
const KEPT_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(crate) struct Table {
    /// Oldest first.
    commands: RefCell<Vec<Rc<Command>>>,
    open: Cell<usize>,
    /// Counts starts and exits.
    revision: watch::Sender<u64>,
}

impl Table {
    /// Pids and tags can be used again, so the newest match wins.
    pub(crate) fn find(&self, selector: &Selector) -> Reply<Rc<Command>> {
        let matches = |info: &CommandInfo| match selector {
            Selector::Id(id) => info.id == *id,
            Selector::Pid(pid) => info.pid == *pid,
            Selector::Tag(tag) => info.tag.as_ref() == Some(tag),
        };
        let found = self.commands.borrow().iter().rfind(|command| matches(&command.info.borrow())).cloned();
        found.ok_or_else(|| {
            let name = match selector {
                Selector::Id(id) => format!("command {id}"),
                Selector::Pid(pid) => format!("process with pid {pid}"),
                Selector::Tag(tag) => format!("process with tag {tag:?}"),
            };
            Failure::new(FailureKind::NotFound, format!("{name} not found"))
        })
    }

    /// A command is the guest's own child only if something killed its shepherd.
    pub(crate) fn reaped(&self, pid: Pid, status: WaitStatus) {
        if let Ok(command) = self.find(&Selector::Pid(pid.as_raw_pid() as u32)) {
            command.orphan_status.send_replace(Some(shepherd::exit_status(status)));
        }
    }

    pub(crate) fn activity(&self) -> Activity {
        let commands = self.commands.borrow();
        let exits = commands
            .iter()
            .filter(|command| command.info.borrow().service.is_none())
            .map(|command| command.exit());
        Activity {
            running_commands: exits.clone().filter(Option::is_none).count(),
            last_exit_ms: exits.flatten().map(|exit| exit.at_ms).max(),
            held_until_ms: None,
        }
    }

    pub(crate) async fn report_running(&self, channel: &mut Channel) -> Reply<()> {
        self.report(channel, |info| info.exit.is_none()).await?;
        reply(channel, None::<CommandInfo>).await
    }

    pub(crate) async fn journal(&self, channel: &mut Channel, mut since: u64, follow: bool) -> Reply<()> {
        let mut revision = self.revision.subscribe();
        loop {
            let now = *revision.borrow_and_update();
            self.report(channel, |info| (since + 1..=now).contains(&info.revision)).await?;
            since = now;
            if !follow {
                return reply(channel, None::<CommandInfo>).await;
            }
            tokio::select! {
                _ = revision.changed() => {}
                () = channel.hung_up() => return Ok(()),
            }
        }
    }

    async fn report(&self, channel: &mut Channel, wanted: impl Fn(&CommandInfo) -> bool) -> Reply<()> {
        let mut commands = self.commands.borrow().clone();
        commands.retain(|command| wanted(&command.info.borrow()));
        commands.sort_by_key(|command| command.info.borrow().revision);
        for command in commands {
            // It may have changed while the others were being sent.
            let info = Some(command.info.borrow().clone()).filter(&wanted);
            if info.is_some() {
                reply(channel, info).await?;
            }
        }
        Ok(())
    }

    fn reserve(&self) -> Reply<Place<'_>> {
        if self.open.get() >= MAX_OPEN_COMMANDS {
            let message =
                format!("the sandbox already runs {MAX_OPEN_COMMANDS} commands, which is the limit");
            return Err(Failure::new(FailureKind::Exhausted, message));
        }
        self.open.update(|open| open + 1);
        Ok(Place(self))
    }

    fn insert(&self, command: Rc<Command>) {
        self.touch(&command);
        self.commands.borrow_mut().push(command);
    }

    fn touch(&self, command: &Command) {
        self.revision.send_modify(|revision| *revision += 1);
        command.info.borrow_mut().revision = *self.revision.borrow();
    }

    /// Drops the output of the oldest finished commands, and only much later their exit status, which a
    /// server that was away has yet to record.
    fn trim(&self) {
        let mut commands = self.commands.borrow_mut();
        let mut bytes = 0;
        for command in commands.iter().rev().filter(|command| command.is_finished()) {
            bytes += command.weight();
            if bytes > KEPT_BYTES {
                command.shed();
            }
        }
        let mut excess = commands.len().saturating_sub(KEPT_COMMANDS);
        commands.retain(|command| {
            // That a service has done its job is all that keeps it from being started again.
            let succeeded = command.exit().is_some_and(|exit| exit.status == ExitStatus::Code(0));
            let is_done_service = succeeded && command.info.borrow().service.is_some();
            let forget = excess > 0 && command.is_finished() && !is_done_service;
            excess -= usize::from(forget);
            !forget
        });
    }
}

/// One of the places among the open commands.
struct Place<'a>(&'a Table);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.open.update(|open| open - 1);
        self.0.trim();
    }
}
