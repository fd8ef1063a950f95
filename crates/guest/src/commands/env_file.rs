//! A file of variables for every command, in the form that OpenSandbox's SDKs append to it.
//!
//! An entry is `NAME=value`, `NAME='literal'` or `NAME="with \n escapes"`. Nothing in it is expanded.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

const MAX_SIZE: u64 = 256 << 10;

/// Another user's file counts as empty, or that user could choose what this one runs.
pub(super) fn read(path: &str, uid: u32) -> Vec<(String, String)> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).ok();
    let is_fit = |file: &File| file.metadata().is_ok_and(|it| it.is_file() && [0, uid].contains(&it.uid()));
    let mut bytes = Vec::new();
    file.filter(is_fit).map(|file| file.take(MAX_SIZE).read_to_end(&mut bytes));
    parse(&String::from_utf8_lossy(&bytes))
}

fn parse(text: &str) -> Vec<(String, String)> {
    let (mut rest, mut entries) = (text.trim_start_matches('\u{feff}'), Vec::new());
    while let Some(line) = rest.split('\n').next().filter(|_| !rest.is_empty()) {
        let is_name =
            |name: &str| !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || it == '_');
        if let Some((head, _)) = line.split_once('=')
            && let name = head.trim().trim_start_matches("export ").trim()
            && is_name(name)
        {
            let value;
            (value, rest) = value_at(rest[head.len() + 1..].trim_start_matches([' ', '\t']));
            entries.extend((!value.contains('\0')).then(|| (name.into(), value)));
        }
        rest = rest.split_once('\n').map_or("", |(_, next)| next);
    }
    entries
}

/// With what follows it.
fn value_at(text: &str) -> (String, &str) {
    if let Some((value, rest)) = text.strip_prefix('\'').and_then(|text| text.split_once('\'')) {
        return (value.into(), rest);
    }
    let Some(quoted) = text.strip_prefix('"') else {
        let (value, rest) = text.split_at(text.find('\n').unwrap_or(text.len()));
        return (value.trim_end().into(), rest);
    };
    let (mut value, mut letters) = (String::new(), quoted.chars());
    while let Some(letter) = letters.next().filter(|letter| *letter != '"') {
        match (letter == '\\').then(|| letters.next()).flatten() {
            None => value.push(letter),
            Some('n') => value.push('\n'),
            Some('r') => value.push('\r'),
            Some('t') => value.push('\t'),
            Some(plain @ ('\\' | '"')) => value.push(plain),
            Some(other) => value.extend([letter, other]),
        }
    }
    (value, letters.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_read_as_written_and_never_expanded() {
        let text =
            "\u{feff}A=$HOME \r\n# B=no\n\nexport C = 'two\nD=lines' # note\nE=\"it's\\n\\\"\\\\ \\d\"\nF=";
        let expected = [("A", "$HOME"), ("C", "two\nD=lines"), ("E", "it's\n\"\\ \\d"), ("F", "")];
        assert_eq!(parse(text), expected.map(|(name, value)| (name.into(), value.into())));
    }
}
