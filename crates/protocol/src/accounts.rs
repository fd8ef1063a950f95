//! The sandbox's accounts, read straight from its files, since a static program has no name service.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use crate::{Failure, FailureKind, Reply};

const MAX_DATABASE: u64 = 16 << 20;

#[derive(Debug, PartialEq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
}

#[derive(Debug)]
pub struct Accounts {
    passwd: String,
    group: String,
}

impl Accounts {
    /// Missing or unreadable files count as empty, so that root can still get in and repair them.
    pub fn load() -> Self {
        let read = |path: &str| {
            let mut bytes = Vec::with_capacity(4096);
            // A pipe or a device could block, or never end.
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
            if let Some(file) = file.ok().filter(|file| file.metadata().is_ok_and(|found| found.is_file())) {
                drop(file.take(MAX_DATABASE).read_to_end(&mut bytes));
            }
            String::from_utf8_lossy(&bytes).into_owned()
        };
        Self { passwd: read("/etc/passwd"), group: read("/etc/group") }
    }

    /// Finds `USER[:GROUP]`, each a name or a number. The default is `user` where that exists, and otherwise root.
    pub fn user(&self, wanted: Option<&str>) -> Reply<User> {
        let Some((user, group)) = wanted.and_then(|wanted| wanted.split_once(':')) else {
            return self.account(wanted);
        };
        let named = records(&self.group).find(|fields| fields[0] == group);
        let gid = named.as_ref().and_then(|fields| fields.get(2)).unwrap_or(&group).parse();
        let unknown =
            |_| Failure::new(FailureKind::UnknownUser, format!("the sandbox has no group {group:?}"));
        Ok(User { gid: gid.map_err(unknown)?, ..self.account(Some(user))? })
    }

    fn account(&self, wanted: Option<&str>) -> Reply<User> {
        let root = || User { name: "root".into(), uid: 0, gid: 0, home: "/".into() };
        let find = |wanted: &str| {
            let mut users = records(&self.passwd).filter_map(|fields| {
                let [name, _, uid, gid, _, home, ..] = fields[..] else { return None };
                let home = if home.starts_with('/') { home } else { "/" };
                (name == wanted || uid == wanted).then_some((
                    name,
                    uid.parse().ok()?,
                    gid.parse().ok()?,
                    home,
                ))
            });
            users.next().map(|(name, uid, gid, home)| User { name: name.into(), uid, gid, home: home.into() })
        };
        match wanted {
            None => Ok(find("user").or_else(|| find("root")).unwrap_or_else(root)),
            Some(name @ ("root" | "0")) => Ok(find(name).unwrap_or_else(root)),
            // Images often name a number that has no account.
            Some(name) => find(name)
                .or_else(|| Some(User { name: name.into(), uid: name.parse().ok()?, ..root() }))
                .ok_or_else(|| {
                    Failure::new(FailureKind::UnknownUser, format!("the sandbox has no user {name:?}"))
                }),
        }
    }

    pub fn groups_of(&self, user: &User) -> Vec<u32> {
        let extra = records(&self.group).filter_map(|fields| {
            let [_, _, gid, members, ..] = fields[..] else { return None };
            members.split(',').any(|member| member == user.name).then(|| gid.parse().ok())?
        });
        [user.gid].into_iter().chain(extra).collect()
    }

    pub fn user_name(&self, uid: u32) -> String {
        name_of(&self.passwd, uid)
    }

    pub fn group_name(&self, gid: u32) -> String {
        name_of(&self.group, gid)
    }
}

impl User {
    /// Relative paths and `~/` start at the user's home.
    pub fn resolve(&self, path: &str) -> Reply<PathBuf> {
        let relative = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => rest.trim_start_matches('/'),
            Some(_) => {
                let message = format!("cannot expand {path:?}: only the user's own home can be written as ~");
                return Err(Failure::new(FailureKind::Invalid, message));
            }
            None => path,
        };
        Ok(self.home.join(relative).components().collect())
    }
}

fn records(database: &str) -> impl Iterator<Item = Vec<&str>> {
    database.lines().map(|line| line.split(':').collect())
}

fn name_of(database: &str, id: u32) -> String {
    let id = id.to_string();
    let found = database.lines().find(|line| line.split(':').nth(2) == Some(&id));
    found.and_then(|line| line.split(':').next()).map_or(id.clone(), String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accounts(passwd: &str) -> Accounts {
        Accounts { passwd: passwd.into(), group: "sudo:x:27:other,user\r\nusers:x:100:username\n".into() }
    }

    #[test]
    fn damaged_lines_do_not_hide_a_user() {
        let accounts = accounts("junk\n\nuser:x:no:1::/:\nuser:x:1000:1001::/home/user:/bin/bash\r\n");
        let user = accounts.user(None).unwrap();
        assert_eq!(user, User { name: "user".into(), uid: 1000, gid: 1001, home: "/home/user".into() });
        assert_eq!(accounts.groups_of(&user), [1001, 27]);
        assert_eq!(accounts.user(Some("1000")).unwrap(), user);
    }

    #[test]
    fn users_are_named_as_images_name_them() {
        let accounts = accounts("user:x:1000:1001::/home/user:/bin/sh\n");
        let ids = |wanted| accounts.user(Some(wanted)).map(|user| (user.uid, user.gid)).ok();
        assert_eq!(ids("user:sudo"), Some((1000, 27)));
        assert_eq!(ids("65532:65532"), Some((65532, 65532)));
        assert_eq!(ids("65532"), Some((65532, 0)));
        assert_eq!(ids("user:staff"), None);
    }

    #[test]
    fn only_root_exists_without_a_passwd_file() {
        assert_eq!(accounts("").user(None).unwrap().uid, 0);
        assert_eq!(accounts("").user(Some("user")).unwrap_err().kind, FailureKind::UnknownUser);
    }

    #[test]
    fn paths_resolve_against_the_home() {
        let user = User { name: "u".into(), uid: 1, gid: 1, home: "/home/u".into() };
        for (path, expected) in [
            ("", "/home/u"),
            ("~", "/home/u"),
            ("~//a", "/home/u/a"),
            ("./a/", "/home/u/a"),
            ("/etc/./a", "/etc/a"),
        ] {
            assert_eq!(user.resolve(path).unwrap().to_str(), Some(expected));
        }
        assert_eq!(user.resolve("~root/a").unwrap_err().kind, FailureKind::Invalid);
    }
}
