//! What sets a sandbox with Docker apart.

use std::path::Path;

use hibernal_disk::{Attributes, Kind};
use hibernal_runtime::{Mode, Mount, Source};

use crate::boot::Plan;
use crate::model::{self, Service, Services};
use crate::sandbox::revision_of;
use crate::store::OWNERS;
use crate::{Engine, Error, ErrorKind, Result};

/// Overlayfs cannot lie over overlayfs, so the data is a directory of the upper layer, mounted past the overlay.
pub(crate) const DATA: &str = "/.docker";
pub(crate) const DATA_MOUNT: &str = "/var/lib/docker";
const SERVICE: &str = "docker";

pub(crate) fn cannot_hibernate() -> Error {
    Error::new(
        ErrorKind::CannotDump,
        "the memory of a sandbox with Docker cannot be kept on disk, unless it is a microvm; stop the sandbox instead",
    )
}

/// These would hide what Docker has mounted, or be hidden by it.
pub(crate) fn check_mounts(mounts: &[model::Mount]) -> Result<()> {
    let clash = mounts
        .iter()
        .find(|mount| Path::new(DATA_MOUNT).starts_with(&mount.path) || mount.path == Path::new("/run"));
    clash.map_or(Ok(()), |mount| {
        Err(Error::invalid(format!("with Docker, nothing can be mounted at {:?}", mount.path)))
    })
}

/// Makes the daemon one of the services, or takes it out of them.
pub(crate) fn fit_services(services: &mut Services, docker: bool) {
    let words = |line: &str| line.split(' ').map(String::from).collect();
    let daemon = Service {
        revision: revision_of(SERVICE.into()),
        argv: words("dockerd --storage-driver=overlay2 --cgroup-parent=/work/docker"),
        cwd: Some("/".into()),
        user: Some("root".into()),
        sealed_env: None,
        ready: Some(words("docker version")),
    };
    services.retain(|_, service| service.revision != daemon.revision);
    if docker {
        services.entry(SERVICE.into()).or_insert(daemon);
    }
}

impl Engine {
    pub(crate) fn require_docker_allowed(&self) -> Result<()> {
        let forbidden =
            || Error::new(ErrorKind::Conflict, "the operator of this server forbids sandboxes with Docker");
        self.settings.allows_docker.then_some(()).ok_or_else(forbidden)
    }

    /// One that was made before Docker was forbidden still starts, so that its files can be reached.
    pub(crate) fn mode(&self, docker: bool) -> Mode {
        if docker && self.settings.allows_docker { Mode::Docker } else { Mode::Plain }
    }

    /// The daemon is not started where Docker is forbidden, since it could only fail.
    pub(crate) fn starts(&self, service: &Service) -> bool {
        self.settings.allows_docker || service.revision != revision_of(SERVICE.into())
    }

    /// Call it before the disk is mounted. The directory is covered too, since changing it through the overlay as well
    /// would confuse that.
    pub(crate) async fn docker_data(&self, plan: &Plan) -> Result<Vec<Mount>> {
        if plan.shape.mode != Mode::Docker || plan.shape.isolation.has_disk_image() {
            return Ok(Vec::new());
        }
        let (disk, attributes) = (plan.disk.0, Attributes { uid: Some(0), gid: Some(0), mode: Some(0o710) });
        self.with_pool(move |pool| {
            Ok(pool.contents(Kind::Disk, disk, OWNERS)?.make_directory(Path::new(DATA), attributes, true)?)
        })
        .await
        .map_err(|error| error.context(format_args!("cannot make {DATA} for Docker's data")))?;
        let source = Source { process: None, base: self.pool.top(Kind::Disk, disk), below: DATA.into() };
        Ok([DATA_MOUNT, DATA]
            .map(|target| Mount { target: target.into(), read_only: false, source: Some(source.clone()) })
            .into())
    }
}
