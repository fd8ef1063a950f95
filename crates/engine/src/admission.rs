//! The limits on what callers may ask for.

use std::path::{Component, Path};
use std::time::Duration;

use hibernal_protocol::Env;
use jiff::Timestamp;

use crate::model::{
    Isolation, MemoryImage, PublicPorts, Resources, SandboxId, SaveSettings, Size, TimeLimits,
};
use crate::{Engine, Error, ErrorKind, Point, Result};

pub const MAX_PAGE: u32 = 1000;
const MIN_MEMORY: Size = Size::mib(32);
const MIN_DISK: Size = Size::mib(16);
const MAX_PUBLIC_PORTS: usize = 256;
const MAX_LEFT_OUT: usize = 64;
const SHORTEST_SAVE_SPAN: Duration = Duration::from_millis(500);
const MAX_KEY: usize = 255;
const MAX_NAME: usize = 63;
const MAX_METADATA_PAIRS: usize = 128;
const MAX_METADATA_KEY: usize = 256;
const MAX_METADATA_BYTES: usize = 64 << 10;
/// The kernel's limit on one argument or variable.
const MAX_EXEC_STRING: usize = (128 << 10) - 1;
/// For a sandbox's variables together, and again for a command's arguments and variables.
const MAX_EXEC_BYTES: usize = 256 << 10;
const MAX_DURATION: Duration = Duration::from_hours(100 * 366 * 24);
/// With less free than this, no new sandbox or template is accepted.
pub(crate) const MIN_POOL_FREE: Size = Size::mib(128);
const MIN_HOST_FREE: Size = Size::mib(32);

#[derive(Debug, Clone, Copy)]
pub(crate) struct Host {
    pub(crate) cpus: u32,
    pub(crate) memory: Size,
}

/// Sizes that a caller asked for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct WantedResources {
    pub cpus: Option<u32>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
}

pub(crate) fn require(condition: bool, complaint: impl FnOnce() -> String) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::invalid(complaint())) }
}

impl Engine {
    pub fn default_resources(&self) -> Resources {
        let Resources { cpus, memory, disk } = self.settings.default_resources;
        Resources { cpus: cpus.min(self.host.cpus), memory: memory.min(self.host.memory), disk }
    }

    /// Lays what was asked for over `current`. Limits are caps, so together they may exceed the host.
    pub(crate) async fn grant(&self, wanted: WantedResources, current: Resources) -> Result<Resources> {
        let Host { cpus: host_cpus, memory: host_memory } = self.host;
        if let Some(cpus) = wanted.cpus {
            require((1..=host_cpus).contains(&cpus), || {
                format!("cpus must be from 1 to the host's {host_cpus}, not {cpus}")
            })?;
        }
        if let Some(memory) = wanted.memory {
            require((MIN_MEMORY..=host_memory).contains(&memory), || {
                format!("memory must be from {MIN_MEMORY} to the host's {host_memory}, not {memory}")
            })?;
        }
        if let Some(disk) = wanted.disk {
            let most = Size(self.with_pool(|pool| pool.capacity()).await?);
            require((MIN_DISK..=most).contains(&disk), || {
                format!("disk must be from {MIN_DISK} to the pool's {most}, not {disk}")
            })?;
        }
        Ok(Resources {
            cpus: wanted.cpus.unwrap_or(current.cpus),
            memory: wanted.memory.unwrap_or(current.memory),
            disk: wanted.disk.unwrap_or(current.disk),
        })
    }

    pub(crate) async fn require_room(&self) -> Result<()> {
        let directory = self.settings.data_directory.clone();
        let (pool, host) =
            self.with_pool(move |pool| Ok((pool.space()?, hibernal_disk::space(&directory)?))).await?;
        let complaint = match (Size(pool.free), Size(host.free)) {
            (_, free) if free < MIN_HOST_FREE => {
                format!("the host's disk is full ({free} free); free some space")
            }
            (free, _) if free < MIN_POOL_FREE => {
                format!("the pool is full ({free} free); remove sandboxes or add space")
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::DiskFull, complaint))
    }
}

pub(crate) fn check_page(limit: u32) -> Result<()> {
    require((1..=MAX_PAGE).contains(&limit), || format!("limit must be from 1 to {MAX_PAGE}, not {limit}"))
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let allowed = |character: char| character.is_ascii_alphanumeric() || "._-".contains(character);
    require(name.len() <= MAX_NAME, || format!("a name has at most {MAX_NAME} characters"))?;
    require(
        name.starts_with(|first: char| first.is_ascii_alphanumeric()) && name.chars().all(allowed),
        || format!("the name {name:?} must start with a letter or digit, and hold only those and \"._-\""),
    )?;
    require(name.parse::<SandboxId>().is_err(), || {
        format!("the name {name:?} would be taken for an id; add a hyphen")
    })
}

pub(crate) fn check_snapshot_name(name: &str) -> Result<()> {
    check_name(name)?;
    require(matches!(name.to_owned().into(), Point::Snapshot(_)), || {
        format!("{name:?} means something else, so no snapshot can have that name")
    })
}

pub(crate) fn check_image_fits(
    isolation: Isolation,
    image: &MemoryImage,
    resources: Resources,
) -> Result<()> {
    // An image also holds the guest, and the runtime's own records. A VM's fits only the size that it had.
    require(isolation == Isolation::Microvm || image.size.0 <= resources.memory.0 + MIN_MEMORY.0, || {
        format!("the processes need {} of memory, which is more than {}", image.size, resources.memory)
    })
}

pub(crate) fn check_span(span: Duration) -> Result<()> {
    require(!span.is_zero(), || "a timeout, lifetime or other period must be above zero".into())?;
    from_now(span).map(drop)
}

pub(crate) fn check_limits(limits: TimeLimits) -> Result<()> {
    limits.idle.map(from_now).transpose()?;
    limits.retention.into_iter().chain(limits.max_age).try_for_each(check_span)
}

pub(crate) fn check_saving(saving: &SaveSettings) -> Result<()> {
    let max_lag = saving.max_lag.filter(|lag| !lag.is_zero());
    for span in saving.interval.into_iter().chain(max_lag) {
        require((SHORTEST_SAVE_SPAN..=MAX_DURATION).contains(&span), || {
            "a save interval or a maximum lag is at least half a second, and at most 100 years".into()
        })?;
    }
    require(saving.leave_out.len() <= MAX_LEFT_OUT, || {
        format!("at most {MAX_LEFT_OUT} paths can be left out")
    })?;
    saving.leave_out.iter().try_for_each(|path| {
        check_plain_path(path)?;
        require(path.parent().is_some(), || "to save nothing, make the sandbox ephemeral".into())?;
        require(!path.to_string_lossy().contains('*'), || {
            format!("{path:?} is a pattern; name each path to leave out")
        })
    })
}

/// Of an operation or a request.
pub(crate) fn check_key(key: &str) -> Result<()> {
    require((1..=MAX_KEY).contains(&key.len()), || {
        format!("a key has from 1 to {MAX_KEY} bytes, and not {}", key.len())
    })?;
    require(!key.contains(char::is_control) && key.trim() == key && !matches!(key, "." | ".."), || {
        format!("{key:?} is no key: one has no control character, no space at either end, and more than dots")
    })
}

/// For a path that the host looks up in a copy of a disk.
pub(crate) fn check_plain_path(path: &Path) -> Result<()> {
    let text = path.as_os_str().as_encoded_bytes();
    require(text.len() <= 4095 && !text.contains(&0), || "a path has at most 4095 bytes, and no NUL".into())?;
    require(path.is_absolute() && path.components().all(|part| part != Component::ParentDir), || {
        format!("{path:?} must start with \"/\" and have no \"..\"")
    })
}

pub(crate) fn check_metadata<'a>(
    pairs: impl ExactSizeIterator<Item = (&'a String, &'a String)>,
) -> Result<()> {
    require(pairs.len() <= MAX_METADATA_PAIRS, || {
        format!("metadata has at most {MAX_METADATA_PAIRS} pairs")
    })?;
    let mut bytes = 0;
    for (key, value) in pairs {
        require((1..=MAX_METADATA_KEY).contains(&key.len()), || {
            format!("a metadata key has 1 to {MAX_METADATA_KEY} bytes")
        })?;
        require(!key.contains('\0') && !value.contains('\0'), || format!("metadata {key:?} holds a NUL"))?;
        bytes += key.len() + value.len();
    }
    require(bytes <= MAX_METADATA_BYTES, || {
        format!("metadata has at most {}", Size(MAX_METADATA_BYTES as u64))
    })
}

/// Checks what will be handed to `exec`.
pub(crate) fn check_exec(argv: &[String], env: &Env) -> Result<()> {
    for name in env.keys() {
        require(!name.is_empty() && !name.contains('='), || {
            format!("{name:?} cannot be the name of a variable")
        })?;
    }
    let texts = argv.iter().chain(env.iter().flat_map(|(name, value)| [name, value]));
    require(texts.clone().all(|text| !text.contains('\0')), || "an argument or variable holds a NUL".into())?;
    let lengths =
        argv.iter().map(String::len).chain(env.iter().map(|(name, value)| name.len() + 1 + value.len()));
    require(lengths.clone().all(|length| length <= MAX_EXEC_STRING), || {
        "one argument or variable has at most 128 KiB; write it to a file instead".into()
    })?;
    // Each also costs a pointer and a terminator.
    require(lengths.map(|length| length + 9).sum::<usize>() <= MAX_EXEC_BYTES, || {
        format!("arguments and variables have at most {} together", Size(MAX_EXEC_BYTES as u64))
    })
}

pub(crate) fn check_ports(public: &PublicPorts) -> Result<()> {
    let (PublicPorts::Only(ports) | PublicPorts::AllBut(ports)) = public else { return Ok(()) };
    require(!ports.contains(&0), || "there is no port 0".into())?;
    require(ports.len() <= MAX_PUBLIC_PORTS, || format!("at most {MAX_PUBLIC_PORTS} ports can be public"))
}

pub(crate) fn from_now(duration: Duration) -> Result<Timestamp> {
    require(duration <= MAX_DURATION, || "a timeout or lifetime is at most 100 years".into())?;
    Ok(Timestamp::now() + duration)
}
