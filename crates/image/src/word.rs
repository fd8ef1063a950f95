//! Quotes and variables, as a Dockerfile has them outside of its commands.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Result, bail, ensure};

pub type Variables = BTreeMap<String, String>;

/// The kernel's limit on a variable.
const LONGEST: usize = 128 << 10;
const DEEPEST: usize = 32;

/// Text whose variables are known only when its step is reached.
#[derive(Debug, Clone)]
pub struct Word {
    raw: String,
    escape: char,
}

impl Word {
    pub(crate) fn new(raw: &str, escape: char) -> Self {
        Self { raw: raw.into(), escape }
    }

    /// Stands for exactly this text.
    pub fn literal(text: &str) -> Self {
        Self::new(&format!("'{}'", text.replace('\'', r"'\''")), '\\')
    }

    /// Stands for this text with its variables expanded.
    pub fn with_variables(text: &str) -> Self {
        let escaped = text.replace('\\', r"\\").replace(r"\\$", r"\$").replace('"', "\\\"");
        Self::new(&format!("\"{escaped}\""), '\\')
    }

    /// Splits a line at the white space that is outside quotes.
    pub(crate) fn split(line: &str, escape: char) -> Vec<String> {
        let (mut words, mut quote, mut letters) = (vec![String::new()], None, line.chars());
        while let Some(letter) = letters.next() {
            let Some(word) = words.last_mut().filter(|_| quote.is_some() || !letter.is_whitespace()) else {
                words.push(String::new());
                continue;
            };
            word.push(letter);
            match (letter, quote) {
                (_, None | Some('"')) if letter == escape => word.extend(letters.next()),
                ('"' | '\'', None) => quote = Some(letter),
                _ => _ = quote.take_if(|quote| *quote == letter),
            }
        }
        words.retain(|word| !word.is_empty());
        words
    }

    pub fn expand(&self, variables: &Variables) -> Result<String> {
        Lexer { letters: self.raw.chars().peekable(), escape: self.escape, variables }.until(None, 0)
    }
}

struct Lexer<'a> {
    letters: Peekable<Chars<'a>>,
    escape: char,
    variables: &'a Variables,
}

impl Lexer<'_> {
    fn until(&mut self, end: Option<char>, depth: usize) -> Result<String> {
        ensure!(depth < DEEPEST, "variables are nested too deeply");
        let mut text = String::new();
        loop {
            match (self.letters.next(), end) {
                (letter, _) if letter == end => return Ok(text),
                (None, end) => bail!("a closing {} is missing", end.unwrap_or_default()),
                (Some(letter), Some('\'')) => text.push(letter),
                (Some('$'), _) => text += &self.variable(depth)?,
                (Some(letter), Some('"')) => {
                    let escaped = self
                        .letters
                        .next_if(|next| letter == self.escape && ['"', '$', letter].contains(next));
                    text.push(escaped.unwrap_or(letter));
                }
                (Some(quote @ ('"' | '\'')), _) => text += &self.until(Some(quote), depth + 1)?,
                (Some(letter), _) if letter == self.escape => text.extend(self.letters.next()),
                (Some(letter), _) => text.push(letter),
            }
            ensure!(text.len() <= LONGEST, "a value has at most {} KiB", LONGEST >> 10);
        }
    }

    fn variable(&mut self, depth: usize) -> Result<String> {
        let is_braced = self.letters.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| self.letters.next_if(|next| next.is_alphanumeric() || *next == '_'))
                .collect();
        let mut value = self.variables.get(&name).cloned();
        if !is_braced || self.letters.next_if_eq(&'}').is_some() {
            return Ok(if name.is_empty() { "$".into() } else { value.unwrap_or_default() });
        }
        if self.letters.next_if_eq(&':').is_some() {
            value.take_if(|value| value.is_empty());
        }
        let (operator, other) = (self.letters.next(), self.until(Some('}'), depth + 1)?);
        match (operator, value) {
            (Some('-' | '?'), Some(value)) => Ok(value),
            (Some('-'), None) | (Some('+'), Some(_)) => Ok(other),
            (Some('+'), None) => Ok(String::new()),
            (Some('?'), None) => bail!("{name} is not set: {other}"),
            _ => bail!(
                "{}",
                crate::dockerfile::unsupported(&format!("${{{name}{}…}}", operator.unwrap_or_default()))
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables() -> Variables {
        [("A".into(), "a b".into()), ("EMPTY".into(), String::new())].into()
    }

    #[test]
    fn words_expand_as_docker_expands_them() {
        for (raw, expected) in [
            ("$A/${A}x$NONE", "a b/a bx"),
            (r#"'$A' "$A \" \$A \n" \$A\ "#, r#"$A a b " $A \n $A "#),
            ("${EMPTY:-d}${EMPTY-d}${NONE-$A}", "da b"),
            ("${A:+set}${EMPTY:+no}${NONE:-${NONE:-deep}}", "setdeep"),
            ("5$ $", "5$ $"),
        ] {
            assert_eq!(Word::new(raw, '\\').expand(&variables()).unwrap(), expected, "{raw}");
        }
        for raw in ["'open", "${A", "${NONE:?needed}", "${A#a}", &"${B:-".repeat(10_000)] {
            assert!(Word::new(raw, '\\').expand(&variables()).is_err(), "{raw:.20}");
        }
    }

    #[test]
    fn text_from_an_sdk_stays_as_it_is() {
        let text = r#"it's "$A" \ `x`"#;
        assert_eq!(Word::literal(text).expand(&variables()).unwrap(), text);
        assert_eq!(Word::with_variables(text).expand(&variables()).unwrap(), text.replace("$A", "a b"));
    }

    #[test]
    fn lines_split_outside_quotes() {
        assert_eq!(
            Word::split(r#" a="b \" c"  d=e\ f g='h\' "#, '\\'),
            [r#"a="b \" c""#, r"d=e\ f", r"g='h\'"]
        );
    }
}
