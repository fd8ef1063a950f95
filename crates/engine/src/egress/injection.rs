//! Putting secrets and headers into a sandbox's HTTPS requests. Bodies are never touched.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hibernal_net::{Authority, Injector};
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderName, HeaderValue};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{HeaderRules, Vault};
use crate::admission::require;
use crate::keys::Keys;
use crate::model::{self, Secret, SecretId, Team, TeamId};
use crate::teams::{Teams, placeholder};
use crate::{Engine, Error, Result};

const MARK: &str = "${e2b.";
const BY_NAME: &str = "${e2b.secrets.";
const RANDOM: &str = "${e2b.secrets.v2.";
const MAX_HEADER: usize = 8 << 10;
/// These say where a request goes, and where it ends.
const FIXED_HEADERS: [&str; 5] = ["connection", "content-length", "host", "transfer-encoding", "upgrade"];
const IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b':');

pub(crate) fn random_placeholder() -> String {
    format!("{RANDOM}{}}}", SecretId::random())
}

pub(crate) fn has_random_placeholder(text: &str) -> bool {
    text.contains(RANDOM)
}

/// The secret for which `text` is a placeholder, in any of the forms.
pub(super) fn secret_called<'a>(team: &'a Team, text: &str) -> Option<&'a Secret> {
    let named =
        text.strip_prefix(BY_NAME).and_then(|rest| team.secrets.get(&rest.strip_suffix('}')?.to_lowercase()));
    let may_be_one = text.starts_with(RANDOM) || text.starts_with("hibernal_secret_");
    (named.filter(|secret| secret.random_placeholder.is_none())).or_else(|| {
        team.secrets.values().find(|secret| may_be_one && placeholder(team, &secret.name) == text)
    })
}

/// Replaces each `${e2b.…}`. What is put in is not looked at again.
fn expand(
    mut text: &str,
    value_of: impl Fn(&str) -> std::result::Result<String, String>,
) -> std::result::Result<String, String> {
    let mut done = String::new();
    while let Some(start) = text.find(MARK) {
        let end = text[start..].find('}').map_or(text.len(), |length| start + length + 1);
        done += &text[..start];
        done += &value_of(&text[start..end])?;
        text = &text[end..];
    }
    Ok(done + text)
}

pub(super) fn check_header(name: &str, value: &str) -> Result<()> {
    let is_name = name.parse::<HeaderName>().is_ok_and(|name| !FIXED_HEADERS.contains(&name.as_str()));
    require(is_name, || format!("a rule cannot set the header {:?}", format!("{name:.100}")))?;
    require(name.len() + value.len() <= MAX_HEADER && HeaderValue::from_str(value).is_ok(), || {
        format!("the header {name:.100} has at most {} KiB, and no line break", MAX_HEADER >> 10)
    })?;
    let check = |found: &str| match found.starts_with(BY_NAME) && found.ends_with('}') {
        true => Ok(String::new()),
        false => Err(format!("the header {name} has a placeholder that is not of the form {BY_NAME}NAME}}")),
    };
    expand(value, check).map(drop).map_err(Error::invalid)
}

/// By certificate.
#[derive(Debug, Default)]
pub(crate) struct Authorities(Mutex<HashMap<String, Arc<Authority>>>);

impl Authorities {
    fn open(&self, keys: &Keys, team: &Team) -> Option<Arc<Authority>> {
        let (model::Authority { certificate, sealed_key }, mut all) =
            (team.authority.as_ref()?, self.0.lock());
        if !all.contains_key(certificate) {
            let key: String = keys.unseal(&team.id, sealed_key).ok()?;
            all.insert(certificate.clone(), Authority::open(&key).ok()?.into());
        }
        all.get(certificate).cloned()
    }
}

impl Engine {
    /// Its certificate. A team gets one when it first needs it, and again if its master key was lost.
    pub(crate) async fn authority_of(self: &Arc<Self>, id: &TeamId) -> Result<String> {
        let usable = |engine: &Engine, team: &Team| {
            engine.authorities.open(&engine.keys, team).and(team.authority.clone()).map(|it| it.certificate)
        };
        let make = move |engine: &Engine, team: &mut Team| {
            if let Some(certificate) = usable(engine, team) {
                return Ok((certificate, Vec::new()));
            }
            let (certificate, key) = Authority::generate()?;
            let sealed_key = engine.keys.seal(&team.id, &key)?;
            team.authority = Some(model::Authority { certificate: certificate.clone(), sealed_key });
            Ok((certificate, Vec::new()))
        };
        match usable(self, &self.teams.get(id)) {
            Some(certificate) => Ok(certificate),
            None => self.change_team(id, make).await,
        }
    }
}

/// What one sandbox's requests get.
pub(super) struct Injection {
    pub(super) team: TeamId,
    /// By name.
    pub(super) secrets: BTreeSet<String>,
    pub(super) headers: HeaderRules,
    pub(super) vault: Vault,
    pub(super) teams: Arc<Teams>,
    pub(super) keys: Arc<Keys>,
    pub(super) authorities: Arc<Authorities>,
}

impl fmt::Debug for Injection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Injection").field("secrets", &self.secrets).finish_non_exhaustive()
    }
}

fn names(secret: &Secret, host: &str) -> bool {
    secret.hosts.iter().any(|pattern| pattern.matches(host))
}

impl Injection {
    fn secrets_for<'a>(&'a self, team: &'a Team, host: &'a str) -> impl Iterator<Item = &'a Secret> {
        self.secrets
            .iter()
            .filter_map(|name| team.secrets.get(name))
            .filter(move |secret| names(secret, host))
    }

    /// Only the closest rule applies.
    fn headers_for(&self, host: &str) -> impl Iterator<Item = (&String, &String)> {
        let matching = self.headers.iter().filter(|(pattern, _)| pattern.matches(host));
        matching.max_by_key(|(pattern, _)| pattern.closeness()).into_iter().flat_map(|(_, headers)| headers)
    }

    fn value_of(&self, secret: &Secret) -> std::result::Result<String, String> {
        let lost = |_| format!("secret {} was sealed with another master key; set it again", secret.name);
        self.keys.unseal(&secret.id, &secret.sealed_value).map_err(lost)
    }
}

impl Injector for Injection {
    fn authority_for(&self, host: &str) -> Option<Arc<Authority>> {
        let team = self.teams.get(&self.team);
        let gets_any = self.headers_for(host).next().is_some()
            || self.secrets_for(&team, host).next().is_some()
            || self.vault.names(host);
        gets_any.then(|| self.authorities.open(&self.keys, &team))?
    }

    fn inject(&self, host: &str, request: &mut Parts) -> std::result::Result<(), String> {
        let (team, mut ruled) = (self.teams.get(&self.team), Vec::new());
        let look_up = |text: &str| match secret_called(&team, text) {
            Some(secret) if secret.hosts.is_empty() || names(secret, host) => self.value_of(secret),
            Some(secret) => Err(format!("secret {} is not for this host", secret.name)),
            None => Err("a header rule names a secret that does not exist".into()),
        };
        for (name, value) in self.headers_for(host) {
            // A random placeholder is itself a credential, which the sandbox has to show.
            let applies =
                !has_random_placeholder(value) || request.headers.get(name).is_some_and(|sent| sent == value);
            ruled.push((name, applies.then(|| expand(value, look_up)).transpose()?));
        }
        for secret in self.secrets_for(&team, host) {
            substitute(request, &placeholder(&team, &secret.name), &self.value_of(secret)?, Places::ALL)
                .ok_or("the request is too long")?;
        }
        ruled.into_iter().try_for_each(|(name, value)| set_header(request, name, value))?;
        self.vault.apply(host, request)
    }
}

pub(super) fn set_header(
    request: &mut Parts,
    name: &str,
    value: Option<String>,
) -> std::result::Result<(), String> {
    let unfit = || format!("the header {name} cannot be set");
    let name: HeaderName = name.parse().map_err(|_| unfit())?;
    request.headers.remove(&name);
    if let Some(value) = value {
        request.headers.insert(name, value.parse().map_err(|_| unfit())?);
    }
    Ok(())
}

/// The parts of a request in which a placeholder is replaced.
#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Places {
    pub path: bool,
    pub query: bool,
    /// With the login of Basic authentication.
    pub headers: bool,
}

impl Places {
    const ALL: Self = Self { path: true, query: true, headers: true };
}

pub(super) fn substitute(request: &mut Parts, placeholder: &str, value: &str, places: Places) -> Option<()> {
    // Or a request that is all placeholders would grow a thousandfold.
    let mut left = 16_usize;
    let mut put = |text: &str, value: &str| {
        left = left.checked_sub(text.matches(placeholder).count())?;
        Some(text.replace(placeholder, value))
    };
    if let Some(target) = request.uri.path_and_query().filter(|target| target.as_str().contains(placeholder))
    {
        let (path, query) = target.as_str().split_at(target.path().len());
        let escaped = utf8_percent_encode(value, IN_URL).to_string();
        let mut fill =
            |part: &str, is_wanted| if is_wanted { put(part, &escaped) } else { Some(part.into()) };
        request.uri = (fill(path, places.path)? + &fill(query, places.query)?).parse().ok()?;
    }
    for (name, header) in request.headers.iter_mut().filter(|_| places.headers) {
        let Ok(text) = header.to_str() else { continue };
        let login = text
            .split_once(' ')
            .filter(|(scheme, _)| name == AUTHORIZATION && scheme.eq_ignore_ascii_case("basic"));
        let login =
            login.and_then(|(_, login)| String::from_utf8(BASE64_STANDARD.decode(login.trim()).ok()?).ok());
        let changed = match login.filter(|login| login.contains(placeholder)) {
            Some(login) => format!("Basic {}", BASE64_STANDARD.encode(put(&login, value)?)),
            None if text.contains(placeholder) && !FIXED_HEADERS.contains(&name.as_str()) => {
                put(text, value)?
            }
            None => continue,
        };
        *header = changed.parse().ok()?;
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholder_is_replaced_in_each_place_in_the_form_that_it_needs() {
        let request =
            http::Request::get("/botHELD/x?key=HELD").header("x-key", "a HELD b").header("host", "HELD.test");
        let request = request.header(AUTHORIZATION, format!("basic {}", BASE64_STANDARD.encode("git:HELD")));
        let mut head = request.body(()).unwrap().into_parts().0;
        substitute(&mut head, "HELD", "1:a/b&c", Places::ALL).unwrap();
        assert_eq!(head.uri, "/bot1:a%2Fb%26c/x?key=1:a%2Fb%26c");
        assert_eq!(
            (&head.headers["x-key"], &head.headers["host"]),
            (&"a 1:a/b&c b".parse().unwrap(), &"HELD.test".parse().unwrap())
        );
        assert_eq!(head.headers[AUTHORIZATION], format!("Basic {}", BASE64_STANDARD.encode("git:1:a/b&c")));
        head.headers.insert("x-key", "HELD".repeat(17).parse().unwrap());
        assert!(substitute(&mut head, "HELD", "value", Places::ALL).is_none());
    }

    #[test]
    fn header_rules_cannot_reframe_a_request_or_use_unknown_placeholders() {
        assert!(check_header("Authorization", "Bearer ${e2b.secrets.token}").is_ok());
        for (name, value) in [
            ("Host", "a"),
            ("a b", "c"),
            ("a", "b\r\nc: d"),
            ("a", "${e2b.identity.tokens.aws}"),
            ("a", "${e2b.secrets.x"),
        ] {
            assert!(check_header(name, value).is_err(), "{name}: {value}");
        }
    }
}
