//! The pipes or the terminal between the guest and a command.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use hibernal_protocol::frame::Stream;
use hibernal_protocol::{Input, TerminalSize};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The guest's ends.
pub(super) struct Stdio {
    pub(super) input: Option<Rc<Endpoint>>,
    pub(super) outputs: Vec<(Stream, Rc<Endpoint>)>,
}

/// The command's stdin, stdout and stderr. Without a stdin it keeps the guest's, which is `/dev/null`.
pub(super) type ChildEnds = [Option<OwnedFd>; 3];

pub(super) fn open(input: Input) -> io::Result<(Stdio, ChildEnds)> {
    if let Input::Terminal(size) = input {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&master)?;
        let slave = match rustix::pty::ioctl_tiocgptpeer(&master, flags) {
            // gVisor opens it only by name.
            Err(Errno::NOTTY) => {
                rustix::fs::open(rustix::pty::ptsname(&master, [])?, flags.into(), Mode::empty())?
            }
            opened => opened?,
        };
        let master = Endpoint::new(master)?;
        master.resize(size)?;
        let stdio = Stdio { input: Some(master.clone()), outputs: vec![(Stream::Terminal, master)] };
        return Ok((stdio, [Some(slave.try_clone()?), Some(slave.try_clone()?), Some(slave)]));
    }
    let pipe = || pipe_with(PipeFlags::CLOEXEC);
    let (stdin, input) = (input == Input::Pipe).then(pipe).transpose()?.unzip();
    let ((main, stdout), (errors, stderr)) = (pipe()?, pipe()?);
    let outputs = vec![(Stream::Main, Endpoint::new(main)?), (Stream::Stderr, Endpoint::new(errors)?)];
    Ok((Stdio { input: input.map(Endpoint::new).transpose()?, outputs }, [stdin, Some(stdout), Some(stderr)]))
}

pub(super) struct Endpoint(AsyncFd<OwnedFd>);

impl Endpoint {
    fn new(descriptor: OwnedFd) -> io::Result<Rc<Self>> {
        rustix::fs::fcntl_setfl(&descriptor, OFlags::NONBLOCK)?;
        // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it lives.
        Ok(Rc::new(Self(unsafe { AsyncFd::register(descriptor) }?)))
    }

    /// Hands `consume` what can be read now; the end of the stream is an empty slice. The buffer is on the
    /// stack so that waiting commands hold none.
    pub(super) fn try_read<T>(&self, consume: impl FnOnce(&[u8]) -> T) -> io::Result<T> {
        let mut buffer = [const { std::mem::MaybeUninit::uninit() }; 32 << 10];
        match rustix::io::read(&self.0, &mut buffer) {
            Ok((data, _)) => Ok(consume(data)),
            Err(Errno::AGAIN) => Err(Errno::AGAIN.into()),
            // A terminal ends in EIO.
            Err(_) => Ok(consume(&[])),
        }
    }

    /// Repeats `attempt`, which reads, whenever there may be something to read.
    pub(super) async fn when_readable<T>(&self, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        self.0.async_io(Interest::READABLE, |_| attempt()).await
    }

    pub(super) async fn write_all(&self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let mut ready = self.0.writable().await?;
            let hung_up = ready.ready().is_write_closed();
            match ready.try_io(|descriptor| Ok(rustix::io::write(descriptor, data)?)) {
                Ok(written) => data = &data[written?..],
                // A full terminal that nobody holds stays ready for ever, and never fails the write.
                Err(_) if hung_up => return Err(io::ErrorKind::BrokenPipe.into()),
                Err(_) => {}
            }
        }
        Ok(())
    }

    pub(super) fn resize(&self, size: TerminalSize) -> io::Result<()> {
        let size = Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(rustix::termios::tcsetwinsize(&self.0, size)?)
    }
}
