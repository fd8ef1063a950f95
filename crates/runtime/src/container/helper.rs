//! Running this program again as a helper, since namespaces are made by forking and the server has threads.

use std::process::{Command, ExitCode, Output, Stdio};

use anyhow::{Result, bail};
use serde::Serialize;

use super::{attach, bucket, criu, launch, tree};
use crate::walled::jail;

pub(crate) const LAUNCH: &str = "--internal-launch";
pub(crate) const CRIU: &str = "--internal-criu";
pub(crate) const SYSCTLS: &str = "--internal-sysctls";
pub(crate) const UNPACK: &str = "--internal-unpack";
pub(crate) const EDIT: &str = "--internal-edit";
pub(crate) const ATTACH: &str = "--internal-attach";
pub(crate) const JAIL: &str = "--internal-jail";
pub(crate) const VISIT: &str = "--internal-visit";
pub(crate) const BUCKET: &str = "--internal-bucket";

/// Call this first in `main`, before any thread exists. `None` means that this process is no helper.
pub fn run_if_helper() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    let (role, job) = (arguments.next()?, arguments.next()?.into_string().ok()?);
    let result = match role.to_str()? {
        LAUNCH => serde_json::from_str(&job).map_err(Into::into).and_then(launch::run),
        UNPACK => serde_json::from_str(&job).map_err(Into::into).and_then(tree::unpack::run),
        EDIT => serde_json::from_str(&job).map_err(Into::into).and_then(tree::run),
        ATTACH => serde_json::from_str(&job).map_err(Into::into).and_then(attach::run),
        BUCKET => serde_json::from_str(&job).map_err(Into::into).and_then(bucket::run).map(drop),
        CRIU => serde_json::from_str(&job).map_err(Into::into).and_then(criu::stage::run).map(drop),
        JAIL => serde_json::from_str(&job).map_err(Into::into).and_then(jail::run),
        VISIT => serde_json::from_str(&job).map_err(Into::into).and_then(jail::run_inside),
        SYSCTLS => serde_json::from_str(&job).map_err(Into::into).and_then(launch::set_sysctls_of),
        _ => return None,
    };
    Some(result.map_or_else(
        |error| {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    ))
}

pub(crate) fn command(role: &str, job: &impl Serialize) -> Result<Command> {
    // This path still works after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg(role).arg(serde_json::to_string(job)?).env_clear();
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Ok(command)
}

/// A helper that has something to say on stderr has failed.
pub(crate) fn answer(output: Output) -> Result<String> {
    match String::from_utf8_lossy(&output.stderr).trim() {
        "" if output.status.success() => Ok(String::from_utf8(output.stdout)?),
        "" => bail!("a helper process failed ({})", output.status),
        complaint => bail!("{complaint}"),
    }
}
