//! Which isolation a sandbox gets, and what each cannot do.

use std::fmt::Display;

use crate::admission::require;
use crate::model::{self, Isolation, Resources, Size};
use crate::snapshots::Seed;
use crate::{Engine, Error, ErrorKind, Result};

/// Its kernel takes a quarter of that.
const LEAST_VM_MEMORY: Size = Size::mib(256);

fn cannot(isolation: Isolation, what: impl Display) -> String {
    format!("a sandbox with the isolation {isolation} cannot {what}")
}

/// A kernel of its own learns the number of CPUs and the size of memory only then.
pub(crate) fn is_sized_at_boot(isolation: Isolation) -> bool {
    isolation != Isolation::Container
}

pub(crate) fn check_features(isolation: Isolation, docker: bool, mounts: &[model::Mount]) -> Result<()> {
    require(!docker || isolation != Isolation::Gvisor, || cannot(isolation, "run Docker; a microvm can"))?;
    require(mounts.is_empty() || isolation == Isolation::Container, || {
        cannot(isolation, "mount volumes, buckets or folders")
    })
}

/// For all that the host would have to read or write the sandbox's files for.
pub(crate) fn require_plain_files(isolation: Isolation, what: &str) -> Result<()> {
    require(!isolation.has_disk_image(), || {
        cannot(isolation, format_args!("{what}, since the host never opens its filesystem"))
    })
}

pub(crate) fn check_saving(isolation: Isolation, saving: &model::SaveSettings) -> Result<()> {
    if saving.leave_out.is_empty() {
        Ok(())
    } else {
        require_plain_files(isolation, "leave paths out of its saves")
    }
}

/// `before` is what its disk had, and its processes if it `keeps_processes`.
pub(crate) fn check_size(
    isolation: Isolation,
    before: Option<Resources>,
    size: Resources,
    keeps_processes: bool,
) -> Result<()> {
    if isolation != Isolation::Microvm {
        return Ok(());
    }
    require(size.memory >= LEAST_VM_MEMORY, || {
        cannot(isolation, format_args!("have less memory than {LEAST_VM_MEMORY}"))
    })?;
    let Some(Resources { cpus, memory, disk }) = before else { return Ok(()) };
    require(size.disk >= disk, || cannot(isolation, format_args!("shrink its disk, which has {disk}")))?;
    require(!keeps_processes || (size.cpus, size.memory) == (cpus, memory), || {
        let advice = "stop it first, or use a snapshot without memory";
        cannot(
            isolation,
            format_args!("change from {cpus} CPUs and {memory} while it keeps its processes; {advice}"),
        )
    })
}

impl Seed {
    /// Files can move between a container and gVisor, and processes nowhere.
    pub(crate) fn move_to(&mut self, isolation: Isolation) -> Result<()> {
        if let Some(own) = self.isolation.filter(|own| *own != isolation) {
            require(own.has_disk_image() == isolation.has_disk_image(), || {
                cannot(isolation, format_args!("use the disk of one with the isolation {own}"))
            })?;
            self.memory = None;
        }
        Ok(())
    }

    pub(crate) fn check_fits(&self, isolation: Isolation, size: Resources) -> Result<()> {
        check_size(isolation, self.isolation.map(|_| self.resources), size, self.memory.is_some())?;
        self.memory.iter().try_for_each(|image| crate::admission::check_image_fits(isolation, image, size))
    }
}

impl Engine {
    /// A worker is never weaker than its parent. Nor is any sandbox weaker than its source, unless that is asked for.
    pub(crate) async fn choose_isolation(
        &self,
        wanted: Option<Isolation>,
        source: Option<Isolation>,
        parent: Option<Isolation>,
    ) -> Result<Isolation> {
        let least = self.settings.min_isolation.max(parent.unwrap_or_default());
        let chosen = wanted.unwrap_or(source.unwrap_or(self.settings.default_isolation).max(least));
        self.require_isolation(chosen).await?;
        require(chosen >= least, || {
            format!("a worker needs at least its parent's isolation, which is {least}")
        })?;
        Ok(chosen)
    }

    /// Fails if the operator forbids it, or this machine lacks what it needs. Nothing weaker is ever used in its place.
    pub(crate) async fn require_isolation(&self, isolation: Isolation) -> Result<()> {
        let (least, conflict) =
            (self.settings.min_isolation, |message| Error::new(ErrorKind::Conflict, message));
        if isolation < least {
            return Err(conflict(format!(
                "the operator of this server requires the isolation {least} or stronger, not {isolation}"
            )));
        }
        let usable = self.runtimes.of(isolation).require_usable().await;
        usable.map_err(|problem| {
            conflict(format!("the isolation {isolation} does not work on this server: {problem:#}"))
        })
    }

    /// A step's command is a tenant's code like any other, and a VM's files cannot become a template.
    pub(crate) fn isolation_for_builds(&self) -> Result<Isolation> {
        let least = self.settings.min_isolation;
        require(!least.has_disk_image(), || {
            format!(
                "this server requires the isolation {least}, in which no build step can run; import an image instead"
            )
        })?;
        Ok(least)
    }
}
