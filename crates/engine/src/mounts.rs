//! What a sandbox sees besides its own disk: volumes, folders of the host, and buckets.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use hibernal_disk::Kind;
use hibernal_runtime::{Instance, Source};

use crate::admission::{check_plain_path, require};
use crate::boot::Plan;
use crate::model::{self, Mount, MountSource, TeamId};
use crate::{Caller, Engine, Error, ErrorKind, Result, docker};

pub(crate) const MAX_MOUNTS: usize = 32;
const RESERVED: [&str; 6] = ["/dev", "/proc", "/sys", "/.hibernal", docker::DATA, docker::DATA_MOUNT];

#[derive(Debug, Clone)]
pub struct NewMount {
    pub path: PathBuf,
    pub read_only: bool,
    pub source: NewSource,
}

#[derive(Clone)]
pub enum NewSource {
    /// By id or name. A missing subpath is made, unless the mount is read-only.
    Volume {
        name: String,
        subpath: PathBuf,
    },
    Host(PathBuf),
    Bucket {
        /// `s3://BUCKET[/PREFIX]`
        url: String,
        endpoint: Option<String>,
        region: Option<String>,
        access_key_id: Option<String>,
        secret_access_key: Option<String>,
        session_token: Option<String>,
    },
}

impl std::fmt::Debug for NewSource {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("NewSource")
    }
}

/// Those that the operator lets sandboxes mount, each with whether they may write to it.
#[derive(Debug, Clone, Default)]
pub struct HostFolders(Vec<(PathBuf, bool)>);

impl FromStr for HostFolders {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let parse = |entry: &str| {
            let path = Path::new(entry.strip_suffix(":rw").or(entry.strip_suffix(":ro")).unwrap_or(entry));
            check_plain_path(path)
                .map(|()| (path.into(), entry.ends_with(":rw")))
                .map_err(|error| error.message)
        };
        text.split(',')
            .map(str::trim)
            .filter(|entry| !entry.is_empty())
            .map(parse)
            .collect::<std::result::Result<_, _>>()
            .map(Self)
    }
}

impl HostFolders {
    /// Whatever links there are below the listed folder, they do not lead out of it.
    fn source(&self, path: &Path, read_only: bool) -> Result<Source> {
        check_plain_path(path)?;
        let allowed = self.0.iter().filter(|(_, is_writable)| read_only || *is_writable);
        let mut found =
            allowed.filter_map(|(base, _)| Some((base.clone(), path.strip_prefix(base).ok()?.into())));
        let manner = if read_only { "" } else { " for writing" };
        let refused = || {
            Error::invalid(format!(
                "the operator has not allowed {path:?}{manner}; see \"serve --host-folders\""
            ))
        };
        found.next().map(|(base, below)| Source { process: None, base, below }).ok_or_else(refused)
    }
}

fn check_target(path: &Path) -> Result<PathBuf> {
    check_plain_path(path)?;
    // A memory image names its mounts in a form that has no way to quote these.
    let is_odd = |letter: char| letter.is_whitespace() || letter.is_control() || "[]:\\".contains(letter);
    require(!path.to_string_lossy().contains(is_odd), || {
        format!("a mount's path has no space and none of []:\\, unlike {path:?}")
    })?;
    let is_reserved = path.parent().is_none() || RESERVED.iter().any(|reserved| path.starts_with(reserved));
    require(!is_reserved, || format!("nothing can be mounted at {path:?}"))
        .map(|()| path.components().collect())
}

impl Engine {
    /// A new mount takes the place of an inherited one with the same path.
    pub(crate) async fn add_mounts(
        self: &std::sync::Arc<Self>,
        caller: &Caller,
        mounts: &mut Vec<Mount>,
        new: Vec<NewMount>,
    ) -> Result<()> {
        mounts.retain(|old| new.iter().all(|new| new.path != old.path));
        require(mounts.len() + new.len() <= MAX_MOUNTS, || {
            format!("a sandbox has at most {MAX_MOUNTS} mounts")
        })?;
        for NewMount { path, read_only, source } in new {
            let path = check_target(&path)?;
            if let Some(other) =
                mounts.iter().find(|other| other.path.starts_with(&path) || path.starts_with(&other.path))
            {
                return Err(Error::invalid(format!("the mounts at {:?} and {path:?} overlap", other.path)));
            }
            let source = match source {
                NewSource::Volume { name, subpath } => {
                    let (volume, subpath) =
                        (self.volume_on_any_node(caller, &name).await?, Path::new("/").join(subpath));
                    check_plain_path(&subpath)?;
                    if !read_only && subpath.parent().is_some() {
                        volume.make_subpath(&subpath).await?;
                    }
                    MountSource::Volume { id: volume.record.id, name: volume.record.name, subpath }
                }
                NewSource::Host(path) => {
                    self.settings.host_folders.source(&path, read_only).map(|_| MountSource::Host(path))?
                }
                bucket => MountSource::Bucket(self.admit_bucket(&caller.team, bucket)?),
            };
            mounts.push(Mount { path, read_only, source });
        }
        Ok(())
    }

    /// Fetches a volume, or starts a bucket's rclone, where that is still to be done.
    pub(crate) async fn open_mount(
        &self,
        plan: &Plan,
        team: &TeamId,
        mount: &Mount,
    ) -> Result<hibernal_runtime::Mount> {
        let source = match &mount.source {
            MountSource::Volume { id, name, subpath } => {
                let gone = || Error::new(ErrorKind::NotFound, format!("volume {name:?} has been removed"));
                let disk = self.fetch_volume(id).await?.ok_or_else(gone)?.disk;
                Source { process: None, base: self.pool.top(Kind::Disk, disk.0), below: subpath.clone() }
            }
            MountSource::Host(path) => self.settings.host_folders.source(path, mount.read_only)?,
            MountSource::Bucket(bucket) => self.open_bucket(plan, team, mount, bucket).await?,
        };
        Ok(hibernal_runtime::Mount {
            target: mount.path.clone(),
            read_only: mount.read_only,
            source: Some(source),
        })
    }

    pub(crate) async fn attach(
        &self,
        instance: &dyn Instance,
        record: &model::Sandbox,
        mount: &Mount,
    ) -> Result<()> {
        let attach = async {
            instance
                .attach(&self.open_mount(&self.plan(record), &record.team, mount).await?)
                .await
                .map_err(Error::unfit)
        };
        attach.await.map_err(|error| error.context(format_args!("cannot mount {:?}", mount.path)))
    }

    /// For a sandbox that wakes, whose own files must stay within reach whatever has become of its mounts. One that
    /// fails is covered, so that no program takes the directory beneath for it. Returns what went wrong.
    pub(crate) async fn attach_or_cover(
        &self,
        instance: &dyn Instance,
        record: &model::Sandbox,
    ) -> Result<Vec<Error>> {
        let mut failures = Vec::new();
        for mount in &record.mounts {
            match self.attach(instance, record, mount).await {
                // The volume is there, and will come with the next try.
                Err(error) if matches!(error.kind, ErrorKind::Unavailable | ErrorKind::DiskFull) => {
                    return Err(error);
                }
                Err(error) => {
                    drop(
                        instance
                            .attach(&hibernal_runtime::Mount {
                                target: mount.path.clone(),
                                read_only: true,
                                source: None,
                            })
                            .await,
                    );
                    failures.push(error);
                }
                Ok(()) => {}
            }
        }
        Ok(failures)
    }
}
