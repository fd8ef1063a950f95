//! Owners and extended attributes as a sandbox sees them, which is how they leave the pool and enter it.
//!
//! The same rules hold in both directions, so what is forged gives no more than a sandbox could make by itself.

const CAPABILITY: &[u8] = b"security.capability";
const ACLS: [&[u8]; 2] = [b"system.posix_acl_access", b"system.posix_acl_default"];
/// Overlayfs's other attributes tie a file to one pool.
const OVERLAY: [&[u8]; 2] = [b"trusted.overlay.opaque", b"trusted.overlay.redirect"];

/// The host's ids that stand for a sandbox's, from its root on.
#[derive(Debug, Clone, Copy)]
pub struct Owners {
    pub first: u32,
    pub count: u32,
}

impl Owners {
    /// A memory image is the server's own.
    pub const SERVER: Self = Self { first: 0, count: 1 };

    /// Overlayfs makes whiteouts as the host's root.
    pub fn inside(self, host: u32) -> u32 {
        host.checked_sub(self.first).filter(|id| *id < self.count).unwrap_or(0)
    }

    pub fn outside(self, id: u32) -> u32 {
        self.first + if id < self.count { id } else { 0 }
    }
}

/// The value with the ids in it changed by `shift`, or `None` for an attribute that is not carried over.
pub fn carry_xattr(name: &[u8], value: &[u8], shift: impl Fn(u32) -> u32) -> Option<Vec<u8>> {
    const NAMED_USER: u8 = 2;
    const NAMED_GROUP: u8 = 8;
    const NAMESPACED: u8 = 3;
    let mut value = value.to_vec();
    let shift = |entry: &mut [u8]| {
        entry.last_chunk_mut().map(|id| *id = shift(u32::from_le_bytes(*id)).to_le_bytes())
    };
    if ACLS.contains(&name) {
        for entry in
            value.get_mut(4..)?.chunks_mut(8).filter(|entry| matches!(entry[0], NAMED_USER | NAMED_GROUP))
        {
            shift(entry)?;
        }
    } else if name == CAPABILITY {
        // Only this revision names the root for whom it holds. Any other would hold on the host.
        shift(Some(&mut value).filter(|value| value.len() == 24 && value[3] == NAMESPACED)?)?;
    } else if !name.starts_with(b"user.") && !OVERLAY.contains(&name) {
        return None;
    }
    Some(value)
}
