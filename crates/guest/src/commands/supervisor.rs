//! The task that follows one command from its start until nothing is left of it.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use hibernal_protocol::frame::{self, Stream};
use hibernal_protocol::{
    CommandInfo, CommandSpec, End, Exit, ExitReason, ExitStatus, Failure, FailureKind, Input, Reply, Timeout,
};
use rustix::process::{Pid, Signal};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::command::{Command, Listener};
use super::output::Characters;
use super::shepherd::{self, Started};
use super::stdio::{self, Endpoint};
use crate::worker::Worker;
use crate::{Guest, now_ms};

/// How long one listener may hold up the output that another is waiting for.
const STALL: Duration = Duration::from_secs(2);
/// How long the first bytes of a character wait for the rest.
const HOLD: Duration = Duration::from_secs(3);
/// Enough reads to empty the largest pipe; a background child may keep it from ever being empty.
const DRAIN_READS: usize = 33;
const KILLED: ExitStatus = ExitStatus::Signal(libc::SIGKILL as u8);

/// The command runs whether or not the caller stays to listen.
pub(crate) async fn start(guest: &Rc<Guest>, spec: CommandSpec) -> Reply<Listener> {
    let (started, listener) = oneshot::channel();
    let guest = guest.clone();
    tokio::task::spawn_local(async move {
        let launch = async { Ok((guest.commands.reserve()?, Supervisor::launch(&guest, spec).await?)) };
        match launch.await {
            Ok((place, (supervisor, mut shepherd))) => {
                drop(started.send(supervisor.command.clone().listen(Some(0))));
                let command = supervisor.run(&mut shepherd).await;
                drop(place);
                // Daemons may be left, which a signal to the tree should still reach.
                match frame::receive::<End>(&mut shepherd.socket).await {
                    Ok(End) => command.tree.set(None),
                    Err(_) => command.lose_shepherd(),
                }
            }
            Err(failure) => drop(started.send(Err(failure))),
        }
    });
    listener.await.map_err(io::Error::other)?
}

struct Supervisor<'a> {
    guest: &'a Guest,
    command: Rc<Command>,
    outputs: Vec<Output>,
    timeout: Option<Timeout>,
    timed_out: Cell<bool>,
    oom_kills_before: Option<u64>,
}

struct Output {
    stream: Stream,
    endpoint: Rc<Endpoint>,
    characters: RefCell<Characters>,
}

impl<'a> Supervisor<'a> {
    async fn launch(guest: &'a Guest, spec: CommandSpec) -> Reply<(Self, Worker)> {
        let (stdio, child_ends) = stdio::open(spec.input).map_err(|error| {
            Failure::new(FailureKind::Exhausted, format!("cannot open the command's streams: {error}"))
        })?;
        let oom_kills_before = guest.workers.oom_kills();
        let keep: Vec<_> = child_ends.iter().flatten().map(AsRawFd::as_raw_fd).collect();
        let mut worker = guest.workers.spawn(&keep, |socket| shepherd::run(socket, &spec, child_ends))?;
        let launching = &guest.commands.launching;
        launching
            .send_modify(|all| all.extend(spec.operation.as_ref().map(|_| (worker.pid, spec.id.clone()))));
        let started = frame::receive::<Reply<_>>(&mut worker.socket).await;
        let is_owned =
            launching.send_if_modified(|all| all.extract_if(.., |(pid, _)| *pid == worker.pid).count() > 0);
        let Started { pid, user } = started??;

        let CommandSpec { id, argv, env, cwd, tag, service, operation, is_setup, input, timeout, .. } = spec;
        let info = CommandInfo {
            id,
            pid,
            argv,
            env,
            cwd,
            user,
            tag,
            service,
            operation: operation.filter(|_| is_owned),
            is_setup,
            output_bytes: 0,
            started_at_ms: now_ms(),
            exit: None,
            revision: 0,
        };
        let command =
            Rc::new(Command::new(info, worker.pid, stdio.input, matches!(input, Input::Terminal(_))));
        guest.commands.insert(command.clone());
        let outputs = stdio.outputs.into_iter();
        let outputs =
            outputs.map(|(stream, endpoint)| Output { stream, endpoint, characters: RefCell::default() });
        let timed_out = Cell::new(false);
        Ok((
            Self { guest, command, outputs: outputs.collect(), timeout, timed_out, oom_kills_before },
            worker,
        ))
    }

    /// Returns once the process has ended and its outputs are closed.
    async fn run(self, shepherd: &mut Worker) -> Rc<Command> {
        let pumps = async {
            join_all(self.outputs.iter().map(|output| self.pump(output))).await;
            self.command.advance(|progress| progress.closed = true);
        };
        let exit = async {
            let status = tokio::select! {
                status = self.wait(shepherd) => status,
                never = self.enforce_timeout() => match never {},
            };
            self.record_exit(status);
        };
        tokio::join!(pumps, exit);
        self.command.input.take();
        self.command
    }

    async fn wait(&self, shepherd: &mut Worker) -> ExitStatus {
        if let Ok(status) = frame::receive(&mut shepherd.socket).await {
            return status;
        }
        // The shepherd was killed, as some must be for a dump. If the command still lives, it is now the guest's own child.
        self.command.lose_shepherd();
        let pid = Pid::from_raw(self.command.info.borrow().pid as i32);
        let mut status = self.command.orphan_status.subscribe();
        if pid.is_some_and(|pid| rustix::process::test_kill_process(pid).is_ok()) {
            drop(status.wait_for(Option::is_some).await);
        }
        status.borrow().unwrap_or(KILLED)
    }

    async fn enforce_timeout(&self) -> std::convert::Infallible {
        if let Some(Timeout { millis, scope }) = self.timeout {
            let mut left = Duration::from_millis(millis);
            while !left.is_zero() {
                self.guest.workers.until_attended(true).await;
                let began = Instant::now();
                drop(timeout(left, self.guest.workers.until_attended(false)).await);
                left = left.saturating_sub(began.elapsed());
            }
            self.timed_out.set(true);
            drop(self.command.signal(Signal::KILL, scope));
        }
        std::future::pending().await
    }

    fn record_exit(&self, status: ExitStatus) {
        for output in &self.outputs {
            (0..DRAIN_READS).take_while(|_| self.read(output).unwrap_or(false)).for_each(drop);
            self.flush(output);
        }
        // A shell whose child was killed exits with the code that stands for the signal.
        let killed = status.shell_code() == KILLED.shell_code();
        let reason = match status {
            _ if killed && self.timed_out.get() => ExitReason::TimedOut,
            _ if killed && self.guest.workers.oom_kills() > self.oom_kills_before => ExitReason::OutOfMemory,
            ExitStatus::Signal(_) => ExitReason::Signaled,
            ExitStatus::Code(_) => ExitReason::Exited,
        };
        self.command.info.borrow_mut().exit = Some(Exit { status, reason, at_ms: now_ms() });
        let end = self.command.log.borrow().end();
        self.command.advance(|progress| progress.exited_at = Some(end));
        self.guest.commands.touch(&self.command);
    }

    async fn pump(&self, output: &Output) {
        loop {
            while !self.command.log.borrow_mut().make_room() {
                tokio::select! {
                    () = self.command.consumed.notified() => {}
                    () = sleep(STALL) => self.command.log.borrow_mut().abandon_stalled_readers(),
                }
            }
            let holding = output.characters.borrow().is_holding();
            tokio::select! {
                more = output.endpoint.when_readable(|| self.read(output)) => {
                    if !more.unwrap_or(false) {
                        return self.flush(output);
                    }
                }
                () = sleep(HOLD), if holding => self.flush(output),
            }
        }
    }

    /// False at the end of the stream.
    fn read(&self, output: &Output) -> io::Result<bool> {
        output.endpoint.try_read(|data| {
            self.append(output, output.characters.borrow_mut().push(data));
            !data.is_empty()
        })
    }

    fn flush(&self, output: &Output) {
        self.append(output, output.characters.borrow_mut().flush());
    }

    fn append(&self, output: &Output, data: bytes::Bytes) {
        self.command.log.borrow_mut().append(output.stream, data);
        self.command.changed.notify_waiters();
    }
}
