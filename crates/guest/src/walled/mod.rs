//! What the guest does besides where it has a kernel of its own: gVisor's, or a VM's.

mod epoll;
mod gvisor;
mod line;
mod machine;
mod network;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use hibernal_protocol::Isolation;
use hibernal_protocol::line::Order;

pub(crate) use self::gvisor::hangs_up_on_orphans;
use crate::Guest;
use crate::worker::Workers;

pub(crate) struct Walled {
    kernel: Kernel,
    incoming: File,
    outgoing: File,
}

#[derive(Clone, Copy)]
enum Kernel {
    Gvisor,
    Machine,
}

/// Sets up what a container's launcher would have. In a container it does nothing, and returns `None`.
pub(crate) fn boot() -> io::Result<Option<Walled>> {
    let has = |word: &str| std::env::args().any(|argument| argument == word);
    let (kernel, (incoming, outgoing)) = if has(Isolation::Gvisor.as_str()) {
        (Kernel::Gvisor, gvisor::boot()?)
    } else if has(Isolation::Microvm.as_str()) {
        (Kernel::Machine, machine::boot(has("docker"))?)
    } else {
        return Ok(None);
    };
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(Some(Walled { kernel, incoming, outgoing }))
}

impl Walled {
    /// A guest that has lost its line can do nothing more for anybody, so it ends, and the host sees that.
    pub(crate) fn serve(self, guest: Rc<Guest>) -> io::Result<impl Future<Output = ()>> {
        let line = line::serve(guest, self.kernel, self.incoming, self.outgoing)?;
        Ok(async {
            drop(line.await);
            std::process::exit(1)
        })
    }
}

impl Kernel {
    /// What a container's server would lend.
    fn cgroup(self) -> io::Result<Vec<OwnedFd>> {
        let files = match self {
            Self::Gvisor => gvisor::cgroup()?,
            Self::Machine => machine::cgroup()?,
        };
        Ok(files.map(OwnedFd::from).into())
    }

    async fn obey(self, order: Order, workers: &Workers) -> io::Result<()> {
        match (self, order) {
            (Self::Gvisor, Order::Hold) => gvisor::hold(workers)?,
            (Self::Gvisor, Order::Release { .. }) => gvisor::release(workers),
            // Its writes go straight to the host's files, and its clock and randomness are the host's.
            (Self::Gvisor, Order::Flush) => {}
            (Self::Gvisor, Order::Fit { pids, .. }) => gvisor::fit(pids)?,
            (Self::Machine, Order::Hold) => machine::hold(workers).await?,
            (Self::Machine, Order::Release { now_us, seed }) => machine::release(workers, now_us, seed)?,
            (Self::Machine, Order::Flush) => machine::flush()?,
            (Self::Machine, Order::Fit { pids, device_bytes }) => machine::fit(pids, device_bytes).await?,
        }
        Ok(())
    }
}

/// Names the step that failed, since the console is all that there is to learn it from.
fn step<T, E: Into<io::Error>>(what: impl std::fmt::Display, result: Result<T, E>) -> io::Result<T> {
    result.map_err(|error| io::Error::other(format!("cannot {what}: {}", error.into())))
}
