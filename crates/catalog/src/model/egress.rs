//! Where a sandbox may connect to.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;
const ALL_PORTS: RangeInclusive<u16> = 0..=u16::MAX;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Egress {
    pub policy: Policy,
    /// Allowed besides, while a rule allows a name.
    pub resolvers: Option<Vec<Ipv4Addr>>,
    /// For each variable, the secret whose placeholder it holds.
    pub secrets: BTreeMap<String, String>,
    pub proxy: Option<SocksProxy>,
    /// The header rules and the proxy's password, encrypted under the master key, for the team.
    pub sealed: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocksProxy {
    /// `host:port`.
    pub address: String,
    pub username: Option<String>,
    pub tls: Option<ProxyTls>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyTls {
    pub server_name: Option<String>,
    /// In PEM. They take the place of the system's.
    pub authorities: Option<String>,
}

/// The first rule that matches decides.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub rules: Vec<Rule>,
    pub allows_rest: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    Allow(Destination),
    Deny(Destination),
}

/// Written `HOST[:PORT[-PORT]]`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Destination {
    pub hosts: Hosts,
    pub ports: RangeInclusive<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Hosts {
    All,
    /// With the host bits that it was written with.
    Range(IpNet),
    Address(IpAddr),
    Names(NamePattern),
}

/// A name, or with `*.` before it every name below that one. It is in lower case.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NamePattern(String);

impl Default for Policy {
    fn default() -> Self {
        Self { rules: Vec::new(), allows_rest: true }
    }
}

impl Policy {
    pub const CLOSED: Self = Self { rules: Vec::new(), allows_rest: false };

    /// Denials win, and to allow anything is to deny the rest.
    pub fn of_lists(allowed: Vec<Destination>, denied: Vec<Destination>) -> Self {
        let allows_rest = allowed.is_empty();
        let rules = denied.into_iter().map(Rule::Deny).chain(allowed.into_iter().map(Rule::Allow));
        Self { rules: rules.collect(), allows_rest }
    }

    fn first(&self, matches: impl Fn(&Rule) -> bool) -> bool {
        self.rules.iter().find(|rule| matches(rule)).map_or(self.allows_rest, Rule::allows)
    }

    /// `name` is the one by which the sandbox has asked for the address, if that is known.
    pub fn allows(&self, address: Ipv4Addr, port: u16, name: Option<&str>) -> bool {
        self.first(|rule| {
            let Destination { hosts, ports } = rule.destination();
            ports.contains(&port)
                && match hosts {
                    Hosts::All => true,
                    Hosts::Range(range) => range.contains(&IpAddr::V4(address)),
                    Hosts::Address(own) => *own == address,
                    Hosts::Names(pattern) => name.is_some_and(|name| pattern.matches(name)),
                }
        })
    }

    /// A query carries data out, so a name is looked up only if some port of it may be reached whatever its address.
    pub fn resolves(&self, name: &str) -> bool {
        self.first(|rule| {
            let to = rule.destination();
            (rule.allows() || to.has_all_ports())
                && match &to.hosts {
                    Hosts::All => true,
                    Hosts::Range(range) => range.prefix_len() == 0 && range.addr().is_ipv4(),
                    Hosts::Address(_) => false,
                    Hosts::Names(pattern) => pattern.matches(name),
                }
        })
    }

    /// Whether it plainly allows nothing.
    pub fn is_closed(&self) -> bool {
        let denies_all = |rule: &Rule| ["*", "0.0.0.0/0"].contains(&rule.destination().to_string().as_str());
        !self.first(|rule| rule.allows() || denies_all(rule))
    }

    pub fn names(&self) -> impl Iterator<Item = (&NamePattern, &Rule)> {
        self.rules.iter().filter_map(|rule| match &rule.destination().hosts {
            Hosts::Names(pattern) => Some((pattern, rule)),
            _ => None,
        })
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = |allows| if allows { "allow" } else { "deny" };
        self.rules
            .iter()
            .try_for_each(|rule| write!(formatter, "{} {}, ", verb(rule.allows()), rule.destination()))?;
        write!(
            formatter,
            "{} {}",
            verb(self.allows_rest),
            if self.rules.is_empty() { "all" } else { "the rest" }
        )
    }
}

impl Rule {
    pub fn allows(&self) -> bool {
        matches!(self, Self::Allow(_))
    }

    pub fn destination(&self) -> &Destination {
        let (Self::Allow(to) | Self::Deny(to)) = self;
        to
    }
}

impl Destination {
    pub fn has_all_ports(&self) -> bool {
        self.ports == ALL_PORTS
    }
}

impl From<Ipv4Addr> for Destination {
    fn from(address: Ipv4Addr) -> Self {
        Self { hosts: Hosts::Address(address.into()), ports: ALL_PORTS }
    }
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let whole = text.trim();
        let unfit = |problem: &str| format!("the rule {:?} {problem}", format!("{whole:.300}"));
        if whole.contains("://") {
            return Err(unfit("is a URL; give only its host, and perhaps a port"));
        }
        let (hosts, ports) = match whole.strip_prefix('[') {
            Some(rest) => match rest.split_once("]:") {
                Some((hosts, ports)) => (hosts, Some(ports)),
                None => (rest.strip_suffix(']').unwrap_or(whole), None),
            },
            None => {
                let parts = whole.split_once(':').filter(|(_, ports)| !ports.contains(':'));
                parts.map_or((whole, None), |(hosts, ports)| (hosts, Some(ports)))
            }
        };
        let range = |ports: &str| {
            let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
            Some(first.parse().ok()?..=last.parse().ok()?)
                .filter(|range| !range.is_empty() && *range.start() > 0)
        };
        let ports = ports.map_or(Some(ALL_PORTS), range);
        let ports =
            ports.ok_or_else(|| unfit("needs a port from 1 to 65535, or a range such as 8000-8999"))?;
        let hosts = (Some(Hosts::All).filter(|_| hosts == "*"))
            .or_else(|| hosts.parse().map(Hosts::Address).ok())
            .or_else(|| hosts.parse().map(Hosts::Range).ok())
            .or_else(|| hosts.parse().map(Hosts::Names).ok());
        let forms = "is none of an address, a CIDR range, a name in ASCII, \"*.\" and a name, or \"*\"";
        Ok(Self { hosts: hosts.ok_or_else(|| unfit(forms))?, ports })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = match &self.hosts {
            Hosts::All => "*".into(),
            Hosts::Range(range) => range.to_string(),
            Hosts::Address(address) => address.to_string(),
            Hosts::Names(pattern) => pattern.to_string(),
        };
        if self.has_all_ports() {
            return formatter.write_str(&hosts);
        }
        let hosts = if hosts.contains(':') { format!("[{hosts}]") } else { hosts };
        match (self.ports.start(), self.ports.end()) {
            (first, last) if first == last => write!(formatter, "{hosts}:{first}"),
            (first, last) => write!(formatter, "{hosts}:{first}-{last}"),
        }
    }
}

/// A host's name in the form that patterns match, unless it is none.
pub fn host_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..=MAX_LABEL).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    // Or a mistyped address would pass for a name.
    let has_letter = name.rsplit('.').next()?.contains(|letter: char| letter.is_ascii_alphabetic());
    (name.len() <= MAX_NAME && name.split('.').all(is_label) && has_letter).then(|| name.to_ascii_lowercase())
}

impl NamePattern {
    pub fn matches(&self, name: &str) -> bool {
        self.0.strip_prefix('*').map_or(self.0 == name, |suffix| name.ends_with(suffix))
    }

    /// Whether it matches every name that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.matches(&other.0)
    }

    pub fn exact(&self) -> Option<&str> {
        Some(self.0.as_str()).filter(|name| !name.starts_with('*'))
    }

    /// Of two that match a name, the closer one has more.
    pub fn closeness(&self) -> usize {
        self.exact().map_or(self.0.len(), |_| usize::MAX)
    }
}

impl FromStr for NamePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (star, name) = text.trim().strip_prefix("*.").map_or(("", text.trim()), |name| ("*.", name));
        host_name(name).map(|name| Self(format!("{star}{name}"))).ok_or_else(|| {
            format!("{:?} is not a name like api.example.com or *.example.com", format!("{text:.300}"))
        })
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

macro_rules! stored_as_text {
    ($($name:ident),*) => {$(
        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }
    )*};
}

stored_as_text!(Destination, NamePattern);

#[cfg(test)]
mod tests {
    use super::*;

    fn all(texts: &[&str]) -> Vec<Destination> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn rules_are_read_as_people_type_them() {
        for text in
            ["*", "*:443", "10.1.2.3/8", "203.0.113.9:22", "::/0", "[2001:db8::1]:80-90", "*.a.test:1"]
        {
            assert_eq!(all(&[text])[0].to_string(), text);
        }
        assert_eq!(all(&[" Files.Example.Test.:443\r"])[0].to_string(), "files.example.test:443");
        let malformed = "1.2.3 1.2.3.256 1.2.3.4/33 a.test:0 a.test:9-8 a.test:65536 a.test: a.*.test *a.test \
                         https://a.test a.test/path a..test bücher.test [::1 a.test;drop *.";
        for text in malformed.split(' ').chain([""]) {
            assert!(text.parse::<Destination>().is_err(), "{text}");
        }
    }

    #[test]
    fn first_match_decides_and_a_wildcard_leaves_out_its_apex() {
        let policy = Policy::of_lists(all(&["*.a.test:443", "203.0.113.0/24"]), all(&["bad.a.test", "*:25"]));
        let (listed, other) = (Ipv4Addr::new(203, 0, 113, 9), Ipv4Addr::new(198, 51, 100, 9));
        assert!(policy.allows(listed, 80, None) && !policy.allows(listed, 25, None));
        assert!(policy.allows(other, 443, Some("x.y.a.test")) && !policy.allows(other, 80, Some("x.a.test")));
        for name in ["a.test", "xa.test", "bad.a.test", "x.a.test.evil.test"] {
            assert!(!policy.allows(other, 443, Some(name)) && !policy.resolves(name), "{name}");
        }
        assert!(policy.resolves("x.a.test"));
    }

    #[test]
    fn names_resolve_unless_every_port_is_closed_to_them() {
        let resolves = |allowed, denied| Policy::of_lists(all(allowed), all(denied)).resolves("a.test");
        assert!(resolves(&[], &[]) && resolves(&["*:443"], &[]) && resolves(&[], &["a.test:22", "::/0"]));
        assert!(!resolves(&[], &["0.0.0.0/0"]) && !resolves(&["203.0.113.9"], &[]));
    }
}
