//! The tools for files.

use std::num::NonZeroU32;

use futures_util::{TryStreamExt, stream};
use hibernal_engine::protocol::{EntryKind, WriteOptions};
use hibernal_engine::{Files, Occurrences, Right};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use super::tools::{Effect, PAGE, Tool, Visit};
use crate::refusal::{Refusal, Result};

/// Source files are read whole more often than logs are.
const FILE_PAGE: usize = 3 * PAGE;

async fn files(visit: &mut Visit, workspace: &str) -> Result<Files> {
    Ok(visit.enter(workspace, Right::Use).await?.files(None).in_workdir())
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Read {
    workspace: String,
    path: String,
    /// The first line to read, counting from 1.
    line: Option<NonZeroU32>,
    /// How many lines to read.
    count: Option<NonZeroU32>,
}

impl Tool for Read {
    const NAME: &str = "read";
    const DESCRIPTION: &str = "Read a text file, or some of its lines. A long one comes a page at a time.";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, visit: &mut Visit) -> Result<String> {
        let (first, count) = (
            self.line.map_or(1, |it| u64::from(it.get())),
            self.count.map_or(u64::MAX, |it| it.get().into()),
        );
        let mut data = files(visit, &self.workspace).await?.read_lines(&self.path, first - 1, count).await?;
        let mut text = Vec::new();
        while text.len() <= FILE_PAGE
            && let Some(chunk) = data.try_next().await?
        {
            text.extend(chunk);
        }
        if text.contains(&0) {
            return Err(Refusal::invalid(
                "the file has NUL bytes, so it is binary or UTF-16; look at it with run",
            ));
        }
        let Some(page) = text.get(..FILE_PAGE).filter(|_| text.len() > FILE_PAGE) else {
            let empty = if first == 1 {
                "[The file is empty]".into()
            } else {
                format!("[The file has no line {first}]")
            };
            return Ok(if text.is_empty() { empty } else { String::from_utf8_lossy(&text).into() });
        };
        Ok(match page.iter().rposition(|byte| *byte == b'\n') {
            Some(last) => {
                let next = first + page.iter().filter(|byte| **byte == b'\n').count() as u64;
                format!("{}[For more, give line={next}]", String::from_utf8_lossy(&page[..=last]))
            }
            None => format!(
                "{}\n[Line {first} is cut here; see its rest with run. For the next, give line={}]",
                String::from_utf8_lossy(page),
                first + 1,
            ),
        })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Write {
    workspace: String,
    path: String,
    content: String,
}

impl Tool for Write {
    const NAME: &str = "write";
    const DESCRIPTION: &str = "Create a file with its directories, or replace all that it holds.";
    const EFFECT: Effect = Effect::Changes;

    async fn call(self, visit: &mut Visit) -> Result<String> {
        let options = WriteOptions { atomic: true, ..WriteOptions::default() };
        let content = stream::iter([Ok(self.content.into())]);
        let entry = files(visit, &self.workspace).await?.write(&self.path, options, content).await?;
        Ok(format!("Wrote {} bytes to {}.", entry.size, entry.path))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Edit {
    workspace: String,
    path: String,
    /// The exact text to replace, with its indentation.
    old: String,
    new: String,
    /// Replaces every occurrence.
    #[serde(default)]
    all: bool,
}

impl Tool for Edit {
    const NAME: &str = "edit";
    const DESCRIPTION: &str =
        "Replace text in a file. Nothing changes unless the text occurs exactly once, or all is set.";
    const EFFECT: Effect = Effect::Changes;

    async fn call(self, visit: &mut Visit) -> Result<String> {
        let wanted = if self.all { Occurrences::AtLeastOne } else { Occurrences::ExactlyOne };
        let count =
            files(visit, &self.workspace).await?.replace(&self.path, &self.old, &self.new, wanted).await?;
        Ok(format!("Replaced {count} in {}.", self.path))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct List {
    workspace: String,
    /// By default, where commands start.
    #[serde(default)]
    path: String,
    /// How many levels; 1 by default.
    depth: Option<NonZeroU32>,
    /// How many entries to pass over, for the next page.
    #[serde(default)]
    skip: usize,
}

impl Tool for List {
    const NAME: &str = "list";
    const DESCRIPTION: &str = "List a directory: files with their sizes in bytes, directories with a slash.";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, visit: &mut Visit) -> Result<String> {
        let files = files(visit, &self.workspace).await?;
        let top = format!("{}/", files.stat(&self.path).await?.path.trim_end_matches('/'));
        let mut entries = files.list(&self.path, self.depth.map_or(1, NonZeroU32::get)).await?;
        entries.sort_unstable_by(|one, other| one.path.cmp(&other.path));
        let mut text = format!("{top} has {} entries", entries.len());
        for (at, entry) in entries.iter().enumerate().skip(self.skip) {
            if text.len() > PAGE {
                return Ok(format!("{text}\n[For more, give skip={at}]"));
            }
            let name = entry.path.strip_prefix(&top).unwrap_or(&entry.path);
            let name = if name.contains(char::is_control) { format!("{name:?}") } else { name.into() };
            text += &match (&entry.link_target, entry.kind) {
                (Some(target), _) => format!("\n{name} -> {}", target.escape_debug()),
                (None, EntryKind::Directory) => format!("\n{name}/"),
                (None, _) => format!("\n{name} {}", entry.size),
            };
        }
        Ok(text)
    }
}
