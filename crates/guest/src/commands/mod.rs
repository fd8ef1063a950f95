//! The commands that the guest remembers.

mod command;
mod env_file;
mod output;
mod shepherd;
mod stdio;
mod supervisor;
pub(crate) mod tree;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use hibernal_protocol::{
    Activity, Channel, CommandInfo, ExitStatus, Failure, FailureKind, MAX_OPEN_COMMANDS, Reply, Scope,
    Selector,
};
use rustix::process::{Pid, Signal, WaitStatus};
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
    /// The operations whose shepherds have not yet reported a start, with their commands' ids.
    launching: watch::Sender<Vec<(Pid, String)>>,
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

    /// An operation that is about to start must not be taken for one that never did.
    pub(crate) async fn until_launched(&self, selector: &Selector) {
        let is_it = |(_, id): &(Pid, String)| matches!(selector, Selector::Id(sought) if sought == id);
        drop(self.launching.subscribe().wait_for(|all| !all.iter().any(is_it)).await);
    }

    /// A command is the guest's own child only if something killed its shepherd.
    pub(crate) fn reaped(&self, pid: Pid, status: WaitStatus) {
        if let Ok(command) = self.find(&Selector::Pid(pid.as_raw_pid() as u32)) {
            command.orphan_status.send_replace(Some(shepherd::exit_status(status)));
        }
    }

    /// For a copy of a sandbox's memory, whose operations the original has carried on with. They have not run
    /// since the image was made, so no fork is under way that could outlast a kill.
    pub(crate) fn disown(&self) {
        for (shepherd, _) in self.launching.send_replace(Vec::new()) {
            tree::signal_descendants(tree::Root::Shepherd(shepherd), Signal::KILL);
            // It fails only for a process that has ended.
            let _ = rustix::process::kill_process(shepherd, Signal::KILL);
        }
        for command in self.commands.borrow().iter() {
            let was_operation = command.info.borrow_mut().operation.take().is_some();
            if was_operation && command.exit().is_none() {
                drop(command.signal(Signal::KILL, Scope::Tree));
            }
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
            let output_bytes = command.log.borrow().end();
            let info = Some(CommandInfo { output_bytes, ..command.info.borrow().clone() }).filter(&wanted);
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

    /// Drops the output of the commands that ended longest ago, and only much later their exit status, which a
    /// server that was away has yet to record.
    fn trim(&self) {
        let mut commands = self.commands.borrow_mut();
        let mut finished: Vec<_> = commands.iter().filter(|command| command.is_finished()).cloned().collect();
        finished.sort_by_key(|command| command.info.borrow().revision);
        let mut bytes = 0;
        for command in finished.iter().rev() {
            bytes += command.weight();
            if bytes > KEPT_BYTES {
                command.shed();
            }
        }
        // That a service has done its job is all that keeps it from being started again.
        finished.retain(|command| {
            let succeeded = command.exit().is_some_and(|exit| exit.status == ExitStatus::Code(0));
            !succeeded || command.info.borrow().service.is_none()
        });
        finished.truncate(commands.len().saturating_sub(KEPT_COMMANDS));
        commands.retain(|command| !finished.iter().any(|old| Rc::ptr_eq(old, command)));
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
