//! Messages about volumes and mounts.

use std::path::PathBuf;

use hibernal_engine::model::{self, MountSource, Size};
use hibernal_engine::{Facts, NewSource};
use jiff::Timestamp;
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewVolume {
    pub name: String,
    /// By default that of a sandbox's disk.
    #[schema(value_type = Option<u64>)]
    pub quota_bytes: Option<Size>,
    /// A volume to copy: as it is now, or as `NAME@POINT` with a save or a time.
    pub from: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Quota {
    #[schema(value_type = u64)]
    pub quota_bytes: Size,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Volume {
    pub id: String,
    pub name: String,
    #[schema(value_type = u64)]
    pub quota_bytes: Size,
    #[schema(value_type = u64)]
    pub used_bytes: Size,
    /// Those that mount it, asleep or not.
    pub sandboxes: Vec<String>,
    /// Null without a store.
    pub saved_at: Option<Timestamp>,
    pub created_at: Timestamp,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct VolumeEntry {
    pub name: String,
    pub path: String,
    /// `file`, `directory`, `symlink` or `other`.
    pub kind: String,
    pub mode: u32,
    pub size_bytes: u64,
    pub uid: u32,
    pub gid: u32,
    pub modified_at: Option<Timestamp>,
    pub link_target: Option<String>,
}

impl From<Facts> for VolumeEntry {
    fn from(Facts { path, kind, mode, uid, gid, size, times, target }: Facts) -> Self {
        let kind = match kind {
            FileType::RegularFile => "file",
            FileType::Directory => "directory",
            FileType::Symlink => "symlink",
            _ => "other",
        };
        Self {
            name: path.file_name().unwrap_or_default().to_string_lossy().into(),
            path: path.to_string_lossy().into(),
            kind: kind.into(),
            mode,
            size_bytes: size,
            uid,
            gid,
            modified_at: Timestamp::from_second(times[1]).ok(),
            link_target: target.map(|target| target.to_string_lossy().into()),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewMount {
    /// In the sandbox.
    #[schema(value_type = String)]
    pub path: PathBuf,
    #[serde(default)]
    pub read_only: bool,
    pub source: Source,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Source {
    Volume {
        name: String,
        /// A directory of the volume, which is made if the mount can write.
        subpath: Option<String>,
    },
    /// A folder that the operator has allowed, or one below it.
    Host { path: String },
    /// The keys are stored encrypted, and neither shown nor given to the sandbox. Without any it is read anonymously.
    Bucket {
        /// `s3://BUCKET[/PREFIX]`
        url: String,
        /// Amazon's by default.
        endpoint: Option<String>,
        region: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        access_key_id: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        secret_access_key: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        session_token: Option<String>,
    },
}

impl From<NewMount> for hibernal_engine::NewMount {
    fn from(NewMount { path, read_only, source }: NewMount) -> Self {
        let source = match source {
            Source::Volume { name, subpath } => {
                NewSource::Volume { name, subpath: subpath.unwrap_or_default().into() }
            }
            Source::Host { path } => NewSource::Host(path.into()),
            Source::Bucket { url, endpoint, region, access_key_id, secret_access_key, session_token } => {
                NewSource::Bucket { url, endpoint, region, access_key_id, secret_access_key, session_token }
            }
        };
        Self { path, read_only, source }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Mount {
    pub path: String,
    pub read_only: bool,
    pub source: Source,
}

impl From<model::Mount> for Mount {
    fn from(model::Mount { path, read_only, source }: model::Mount) -> Self {
        let text = |path: PathBuf| path.to_string_lossy().into_owned();
        let source = match source {
            MountSource::Volume { name, subpath, .. } => {
                Source::Volume { name, subpath: Some(text(subpath)).filter(|path| path != "/") }
            }
            MountSource::Host(path) => Source::Host { path: text(path) },
            MountSource::Bucket(model::Bucket { location, endpoint, region, .. }) => Source::Bucket {
                url: format!("s3://{location}"),
                endpoint,
                region,
                access_key_id: None,
                secret_access_key: None,
                session_token: None,
            },
        };
        Self { path: text(path), read_only, source }
    }
}
