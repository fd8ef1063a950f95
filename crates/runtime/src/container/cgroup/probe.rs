//! Reading what an instance has used.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};

use super::control::field;
use super::{Cgroup, WORK};
use crate::Usage;
use crate::container::init::Init;

/// It keeps the file with the CPU time open, since opening that costs several times as much as reading it.
#[derive(Debug, Default)]
pub(crate) struct Probe(OnceLock<File>);

impl Probe {
    fn file(&self, cgroup: &Cgroup) -> Result<&File> {
        if let Some(file) = self.0.get() {
            return Ok(file);
        }
        let file =
            File::open(cgroup.file(WORK, "cpuacct.usage", "cpu.stat")).context("the cgroup is gone")?;
        Ok(self.0.get_or_init(|| file))
    }

    pub(crate) fn cpu_time(&self, cgroup: &Cgroup) -> Result<Duration> {
        let mut text = [0; 512];
        let length = self.file(cgroup)?.read_at(&mut text, 0)?;
        let text = str::from_utf8(&text[..length])?;
        Ok(match cgroup.is_v2() {
            true => Duration::from_micros(field(text, "usage_usec")?),
            false => Duration::from_nanos(text.trim().parse()?),
        })
    }

    pub(crate) fn usage(&self, cgroup: &Cgroup, init: &Init) -> Result<Usage> {
        let ((memory_bytes, cache_bytes), (received, sent_bytes)) = (cgroup.memory()?, init.traffic()?);
        Ok(Usage {
            cpu_time: self.cpu_time(cgroup)?,
            memory_bytes,
            cache_bytes,
            network_bytes: received + sent_bytes,
            sent_bytes,
            // Either alone may repeat after a reboot, or on another node. A pid has 22 bits.
            instance: self.file(cgroup)?.metadata()?.ino() << 22 | init.pid.as_raw_pid() as u64,
        })
    }
}
