//! The helpers that confine a program of the host's.
//!
//! A jail has namespaces of its own like a container, and its root is nobody on the host. It sees the host's programs and
//! libraries, read-only, and what it is shown. The program brings its own seccomp filter.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::{FileType, Mode};
use rustix::mount::MountAttrFlags;
use rustix::process::{Gid, Pid, Uid, WaitOptions};
use rustix::thread::{self, CapabilitySet, ThreadNameSpaceType};
use serde::{Deserialize, Serialize};

use super::line;
use crate::Layers;
use crate::container::cgroup::Cgroup;
use crate::container::init::Init;
use crate::container::mounts::{self, INERT};
use crate::container::{ROOT_ID, helper, launch, user_namespace};

/// An inmate's descriptors are numbered from here, which is above all that the helper has open.
pub(super) const FIRST_DESCRIPTOR: RawFd = 100;
/// Where a visitor finds the directory that it was given.
pub(super) const VISITORS_DIRECTORY: &str = "/proc/self/fd/100";
/// Where a jail sees the root filesystem.
pub(super) const ROOT: &str = "/rootfs";
const SYSTEM: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache"];
const DEVICES: [&str; 5] = ["null", "zero", "random", "urandom", "tty"];

/// A program, and what it is given.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Inmate {
    /// With no link in it. The jail sees it at the same path.
    pub(super) program: PathBuf,
    pub(super) arguments: Vec<String>,
    /// Besides the harmless ones.
    pub(super) devices: Vec<String>,
    pub(super) shown: Vec<Shown>,
    /// Made in the jail, with these contents.
    pub(super) files: Vec<(PathBuf, String)>,
    pub(super) descriptors: Vec<Descriptor>,
    pub(super) root: Option<(Layers, crate::Mode)>,
    /// Each path is covered by a file of the jail's, or else by an empty directory.
    pub(super) covered: Vec<(PathBuf, Option<PathBuf>)>,
    /// Whether it has every capability in the jail's namespaces, or none.
    pub(super) is_root: bool,
    /// Whether its standard input and output are the line. If not, its output goes to the log.
    pub(super) speaks_on_stdio: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Shown {
    source: PathBuf,
    target: PathBuf,
    is_writable: bool,
}

impl Shown {
    pub(super) fn read_only(source: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Self {
        Self { source: source.into(), target: target.into(), is_writable: false }
    }

    pub(super) fn writable(source: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Self {
        Self { is_writable: true, ..Self::read_only(source, target) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Descriptor {
    /// A socket that listens at this path on the host.
    Listener(PathBuf),
    Reader(PathBuf),
    /// A new network device in the jail.
    Tap,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Spec {
    inmate: Inmate,
    cgroup: Cgroup,
    /// Where the line is. Without one, the helper waits for the inmate.
    directory: Option<PathBuf>,
}

/// One whose inmate is yet to be started, and never is if this is dropped or the server dies.
pub(super) struct Jail {
    pub(super) pid: Pid,
    gate: io::PipeWriter,
}

impl Jail {
    /// Blocks.
    pub(super) fn build(inmate: Inmate, cgroup: &Cgroup, directory: &Path) -> Result<Self> {
        let (spec, (waiting, gate)) =
            (Spec { inmate, cgroup: cgroup.clone(), directory: Some(directory.into()) }, io::pipe()?);
        let output = helper::command(helper::JAIL, &spec)?.stdin(waiting).output()?;
        let pid = helper::answer(output).context("cannot make the sandbox's jail")?;
        Ok(Self { pid: Pid::from_raw(pid.trim().parse()?).context("the helper reported no process")?, gate })
    }

    pub(super) fn start_inmate(mut self) -> Result<()> {
        self.gate.write_all(&[0]).context("the sandbox's jail has ended")
    }
}

/// Runs a program to its end, in a jail of its own. Blocks.
pub(super) fn complete(inmate: Inmate, cgroup: &Cgroup) -> Result<()> {
    let spec = Spec { inmate, cgroup: cgroup.clone(), directory: None };
    helper::answer(helper::command(helper::JAIL, &spec)?.output()?).map(drop)
}

/// Runs a program to its end in a jail that exists, which can write to `directory` from then on.
pub(super) async fn visit(init: &Init, cgroup: &Cgroup, argv: Vec<OsString>, directory: &Path) -> Result<()> {
    let mut helper =
        tokio::process::Command::from(helper::command(helper::VISIT, &(cgroup, argv, directory))?);
    let output = helper.stdin(init.handle()?).output().await;
    cgroup.kill_visitors();
    helper::answer(output?).map(drop)
}

/// A socket's path has to be short, and a data directory's need not be. This one holds while the file is open.
pub(super) fn short_path(path: &Path) -> io::Result<(PathBuf, File)> {
    let (directory, name) = (File::open(path.with_file_name(""))?, path.file_name().unwrap_or_default());
    Ok((Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name), directory))
}

/// What needs the host's privileges.
struct Fittings {
    mounts: Vec<(OwnedFd, PathBuf, bool)>,
    descriptors: Vec<Option<OwnedFd>>,
    stdio: Option<[File; 3]>,
}

pub(crate) fn run(Spec { inmate, cgroup, directory }: Spec) -> Result<()> {
    close_inherited()?;
    cgroup.join().context("cannot join the cgroups")?;
    let fittings = Fittings::prepare(&inmate, directory.as_deref())?;
    let namespaces =
        libc::CLONE_NEWPID | libc::CLONE_NEWNS | libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;
    match user_namespace::fork(user_namespace::owner_for(cgroup.name()), namespaces)? {
        None => match fittings.become_inmate(&inmate)? {},
        Some(pid) if directory.is_some() => Ok(writeln!(io::stdout(), "{}", pid.as_raw_pid())?),
        Some(pid) => {
            let status = rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
            ensure!(
                status.is_some_and(|(_, status)| status.exit_status() == Some(0)),
                "{} has failed",
                inmate.program.display()
            );
            Ok(())
        }
    }
}

impl Fittings {
    fn prepare(inmate: &Inmate, directory: Option<&Path>) -> Result<Self> {
        let mut all = vec![(devices(&inmate.devices)?, "/dev".into(), true)];
        let own = Some(&*inmate.program).filter(|program| !program.starts_with("/usr"));
        for path in SYSTEM.into_iter().map(Path::new).filter(|path| path.exists()).chain(own) {
            all.push((mounts::borrow(path)?, path.into(), false));
        }
        for Shown { source, target, is_writable } in &inmate.shown {
            all.push((mounts::borrow(source)?, target.clone(), *is_writable));
        }
        if let Some((layers, mode)) = &inmate.root {
            all.push((mounts::overlay(layers, *mode)?, ROOT.into(), true));
        }
        let open = |descriptor: &Descriptor| match descriptor {
            Descriptor::Listener(path) => {
                short_path(path).and_then(|(path, _open)| UnixListener::bind(path)).map(|it| Some(it.into()))
            }
            Descriptor::Reader(path) => File::open(path).map(|it| Some(it.into())),
            Descriptor::Tap => Ok(None),
        };
        let stdio = |directory: &Path| {
            let pipe = |name| {
                File::options()
                    .read(true)
                    .write(true)
                    .custom_flags(libc::O_NONBLOCK)
                    .open(directory.join(name))
            };
            io::Result::Ok(match inmate.speaks_on_stdio {
                true => [pipe(line::INPUT)?, pipe(line::OUTPUT)?, pipe(line::LOG)?],
                false => [File::open("/dev/null")?, pipe(line::LOG)?, pipe(line::LOG)?],
            })
        };
        Ok(Self {
            mounts: all,
            descriptors: inmate.descriptors.iter().map(open).collect::<io::Result<_>>()?,
            stdio: directory.map(stdio).transpose()?,
        })
    }

    fn become_inmate(self, inmate: &Inmate) -> Result<Infallible> {
        launch::leave_server()?;
        enter_root(&self.mounts, inmate).context("cannot set up the jail's files")?;
        for (number, descriptor) in (FIRST_DESCRIPTOR..).zip(self.descriptors) {
            place(descriptor.map_or_else(tap, Ok)?, number)?;
        }
        if !inmate.is_root {
            fs::write("/proc/sys/user/max_user_namespaces", "0")?;
            launch::keep_capabilities(&[] as &[CapabilitySet])?;
        }
        thread::set_no_new_privs(true)?;
        if let Some([input, output, log]) = self.stdio {
            // This ends the helper's output, and the server goes on to set up the network.
            rustix::stdio::dup2_stdout(output).and(rustix::stdio::dup2_stderr(log))?;
            io::stdin().read_exact(&mut [0]).context("the server has given up")?;
            rustix::stdio::dup2_stdin(input)?;
        }
        Err(Command::new(&inmate.program).args(&inmate.arguments).exec().into())
    }
}

/// Nodes of its own, since the host's may be for its root alone.
fn devices(more: &[String]) -> Result<OwnedFd> {
    let owner = ROOT_ID.to_string();
    let options = [("mode", "755"), ("size", "4k"), ("uid", &owner), ("gid", &owner)];
    let directory = mounts::filesystem("tmpfs", &options, MountAttrFlags::MOUNT_ATTR_NOSUID)?;
    rustix::process::umask(Mode::empty());
    for name in DEVICES.into_iter().chain(more.iter().map(String::as_str)) {
        let path = Path::new("/dev").join(name);
        let number = rustix::fs::stat(&path)
            .with_context(|| format!("this machine has no {}", path.display()))?
            .st_rdev;
        let (name, mode) = (path.file_name().unwrap_or_default(), Mode::from_raw_mode(0o666));
        rustix::fs::mknodat(&directory, name, FileType::CharacterDevice, mode, number)?;
    }
    Ok(directory)
}

fn enter_root(all: &[(OwnedFd, PathBuf, bool)], inmate: &Inmate) -> Result<()> {
    let tmpfs = |size| mounts::filesystem("tmpfs", &[("mode", "755"), ("size", size)], INERT);
    // The kernel grants these only while the host's own is in view, and later ones only beside one that is not covered.
    let procs = [
        ("/proc", mounts::filesystem("proc", &[], INERT)?),
        ("/.proc", mounts::filesystem("proc", &[], INERT)?),
    ];
    mounts::pivot_into(&tmpfs("16m")?)?;
    fs::create_dir("/tmp")?;
    let procs = procs.map(|(target, source)| (source, target.into(), true));
    for (source, target, is_writable) in procs.iter().chain(all) {
        fs::create_dir_all(target.with_file_name(""))?;
        match FileType::from_raw_mode(rustix::fs::fstat(source)?.st_mode) {
            FileType::Directory => fs::create_dir(target)?,
            _ => drop(File::create_new(target)?),
        }
        mounts::attach(source, target)?;
        if !is_writable {
            mounts::make_read_only(target)?;
        }
    }
    mounts::make_private()?;
    inmate.files.iter().try_for_each(|(path, contents)| fs::write(path, contents))?;
    for (target, source) in &inmate.covered {
        mounts::attach(&source.as_ref().map_or_else(|| tmpfs("4k"), mounts::bind)?, target)?;
    }
    Ok(())
}

fn tap() -> Result<OwnedFd> {
    let (device, name) =
        (File::options().read(true).write(true).open("/dev/tun")?, hibernal_protocol::TAP.as_bytes());
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    let mut request = libc::ifreq {
        ifr_name: std::array::from_fn(|at| name.get(at).map_or(0, |byte| *byte as libc::c_char)),
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: flags as libc::c_short },
    };
    // SAFETY: this request takes that structure.
    let status = unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) };
    ensure!(status == 0, "cannot make a network device: {}", io::Error::last_os_error());
    Ok(device.into())
}

/// The copy stays open across `exec`.
fn place(descriptor: impl AsFd, number: RawFd) -> Result<()> {
    // SAFETY: nothing owns a descriptor with so high a number.
    ensure!(unsafe { libc::dup2(descriptor.as_fd().as_raw_fd(), number) } >= 0, io::Error::last_os_error());
    Ok(())
}

/// Whatever the server itself inherited must not reach a jail.
fn close_inherited() -> Result<()> {
    // SAFETY: nothing in this new process owns a descriptor above the standard three.
    ensure!(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } == 0, io::Error::last_os_error());
    Ok(())
}

/// Its stdin is the pidfd of the jail's first process.
pub(crate) fn run_inside((cgroup, argv, directory): (Cgroup, Vec<OsString>, PathBuf)) -> Result<()> {
    close_inherited()?;
    cgroup.join_as_visitor()?;
    thread::set_no_new_privs(true)?;
    // In a mount of its own, from which `..` leads nowhere.
    place(mounts::bind(directory)?, FIRST_DESCRIPTOR)?;
    let namespaces = ThreadNameSpaceType::USER
        | ThreadNameSpaceType::MOUNT
        | ThreadNameSpaceType::PROCESS_ID
        | ThreadNameSpaceType::NETWORK
        | ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION
        | ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME;
    thread::move_into_thread_name_spaces(rustix::stdio::stdin(), namespaces)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
    thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    let (program, arguments) = argv.split_first().context("no program")?;
    let mut child = Command::new(program);
    child.args(arguments).stdin(std::process::Stdio::null()).stdout(std::process::Stdio::null());
    let mut child = child.stderr(std::process::Stdio::piped()).spawn()?;
    let mut complaint = Vec::new();
    if let Some(stderr) = child.stderr.take() {
        stderr.take(400).read_to_end(&mut complaint)?;
    }
    ensure!(
        child.wait()?.success(),
        "{}",
        String::from_utf8_lossy(&complaint).lines().next().unwrap_or("it has failed")
    );
    Ok(())
}
