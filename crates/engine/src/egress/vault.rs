//! Credentials that belong to one sandbox, and the requests that they go into. This is a stored format.

use std::collections::BTreeMap;

use http::request::Parts;
use serde::{Deserialize, Serialize};

use super::injection::{Places, check_header, set_header, substitute};
use crate::Result;
use crate::admission::require;
use crate::model::NamePattern;
use crate::teams::check_secret_value;

const MAX_ENTRIES: usize = 64;
const MAX_BYTES: usize = 256 << 10;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Vault {
    /// Rises with each change. At 0 the sandbox is only prepared for a vault, and trusts the team's authority.
    pub revision: u32,
    pub credentials: BTreeMap<String, Credential>,
    pub bindings: BTreeMap<String, Binding>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Credential {
    pub revision: u32,
    value: String,
}

impl Credential {
    pub fn new(revision: u32, value: String) -> Self {
        Self { revision, value }
    }
}

impl std::fmt::Debug for Credential {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Credential").finish_non_exhaustive()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Binding {
    pub revision: u32,
    /// What its maker calls this kind of authentication.
    pub kind: String,
    pub hosts: Vec<NamePattern>,
    pub methods: Vec<String>,
    /// Each is exact, or ends in `*`.
    pub paths: Vec<String>,
    pub headers: Vec<BoundHeader>,
    pub substitutions: Vec<Substitution>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BoundHeader {
    pub name: String,
    /// Goes before the credential.
    pub prefix: String,
    pub credential: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Substitution {
    pub placeholder: String,
    pub credential: String,
    pub places: Places,
}

impl Binding {
    fn check(&self, name: &str, vault: &Vault) -> Result<()> {
        let unfit = |problem: &str| format!("binding {name:?} {problem}");
        require(!self.hosts.is_empty(), || unfit("names no host"))?;
        let is_path = |path: &String| path.starts_with('/') && !path.trim_end_matches('*').contains('*');
        require(self.paths.iter().all(is_path), || unfit("has a path that is not like /exact or /prefix/*"))?;
        require(self.substitutions.iter().all(|it| !it.placeholder.is_empty()), || {
            unfit("has an empty placeholder")
        })?;
        self.headers.iter().try_for_each(|header| check_header(&header.name, &header.prefix))?;
        let of_headers = self.headers.iter().map(|it| &it.credential);
        of_headers.chain(self.substitutions.iter().map(|it| &it.credential)).try_for_each(|used| {
            require(vault.credentials.contains_key(used), || unfit(&format!("needs the credential {used:?}")))
        })
    }

    /// How closely it names the host, if at all.
    fn closeness(&self, host: &str) -> Option<impl Ord + use<>> {
        self.hosts.iter().filter(|pattern| pattern.matches(host)).map(NamePattern::closeness).max()
    }

    fn covers(&self, request: &Parts) -> bool {
        let path = request.uri.path();
        // A server may resolve these to a place outside the prefix.
        let may_escape =
            ["..", "\\", "%2e", "%2f", "%5c", "%25"].iter().any(|it| path.to_lowercase().contains(it));
        let fits = |pattern: &String| match pattern.strip_suffix('*') {
            Some(prefix) => path.starts_with(prefix) && (prefix == "/" || !may_escape),
            None => path == pattern,
        };
        self.methods.iter().any(|method| method.eq_ignore_ascii_case(request.method.as_str()))
            && self.paths.iter().any(fits)
    }
}

impl Vault {
    pub(super) fn check(&self) -> Result<()> {
        let size = serde_json::to_vec(self).map_or(0, |text| text.len());
        require(self.credentials.len().max(self.bindings.len()) <= MAX_ENTRIES && size <= MAX_BYTES, || {
            format!(
                "a vault has at most {MAX_ENTRIES} credentials, as many bindings, and {} KiB",
                MAX_BYTES >> 10
            )
        })?;
        self.credentials.values().try_for_each(|credential| check_secret_value(&credential.value))?;
        self.bindings.iter().try_for_each(|(name, binding)| binding.check(name, self))
    }

    pub(super) fn names(&self, host: &str) -> bool {
        self.bindings.values().any(|binding| binding.closeness(host).is_some())
    }

    /// Only the binding that names the host most closely applies, and a tie is refused.
    pub(super) fn apply(&self, host: &str, request: &mut Parts) -> std::result::Result<(), String> {
        let covering = self.bindings.iter().filter(|(_, binding)| binding.covers(request));
        let mut found: Vec<_> = covering.filter_map(|it| Some((it.1.closeness(host)?, it))).collect();
        found.sort_by(|one, other| other.0.cmp(&one.0));
        let binding = match &found[..] {
            [] => return Ok(()),
            [(first, (one, _)), (second, (other, _)), ..] if first == second => {
                return Err(format!("the bindings {one:?} and {other:?} both match"));
            }
            [(_, (_, binding)), ..] => binding,
        };
        let value = |name: &String| self.credentials.get(name).map_or("", |it| &it.value);
        for Substitution { placeholder, credential, places } in &binding.substitutions {
            substitute(request, placeholder, value(credential), *places).ok_or("the request is too long")?;
        }
        binding.headers.iter().try_for_each(|BoundHeader { name, prefix, credential }| {
            set_header(request, name, Some(format!("{prefix}{}", value(credential))))
        })
    }
}
