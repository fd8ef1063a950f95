//! `.dockerignore`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

#[derive(Debug)]
pub struct Ignore {
    patterns: GlobSet,
    /// For each pattern, whether it brings back what an earlier one has left out.
    exceptions: Vec<bool>,
}

impl Ignore {
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(!text.contains('\0'), "it is not UTF-8; save it in that encoding");
        let (mut patterns, mut exceptions) = (GlobSetBuilder::new(), Vec::new());
        for line in text
            .trim_start_matches('\u{feff}')
            .split(['\r', '\n'])
            .filter(|line| !line.starts_with('#'))
            .map(str::trim)
        {
            let pattern = line.strip_prefix('!').unwrap_or(line).trim_start();
            let parts: Vec<_> = pattern.split('/').filter(|part| !["", "."].contains(part)).collect();
            if !parts.is_empty() {
                let plain = parts.join("/").replace('{', "[{]").replace('}', "[}]").replace("**.", "**/*.");
                let glob = GlobBuilder::new(&plain).literal_separator(true).build();
                patterns.add(glob.with_context(|| format!("{line:?} is no pattern"))?);
                exceptions.push(line.starts_with('!'));
            }
        }
        Ok(Self { patterns: patterns.build()?, exceptions })
    }

    /// The last pattern that matches the path, or a directory above it, decides. `path` is relative.
    pub fn ignores(&self, path: &Path) -> bool {
        let matches = path
            .ancestors()
            .filter(|path| path.file_name().is_some())
            .flat_map(|path| self.patterns.matches(path));
        matches.max().is_some_and(|last| !self.exceptions[last])
    }

    /// Whether something in an ignored directory may be wanted all the same.
    pub fn has_exceptions(&self) -> bool {
        self.exceptions.contains(&true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_start_at_the_top_and_the_last_one_decides() {
        let ignore = Ignore::parse(
            "\u{feff}/build/\r\n# *\r\n*.md\r\n!README.md\r\n**/*.pyc \r\n./logs\n!logs/keep\n",
        )
        .unwrap();
        for path in ["build", "build/a/b", "NOTES.md", "x.pyc", "a/b/x.pyc", "logs/other"] {
            assert!(ignore.ignores(path.as_ref()), "{path}");
        }
        for path in ["a/build", "docs/NOTES.md", "README.md", "logs/keep/file", "main.py"] {
            assert!(!ignore.ignores(path.as_ref()), "{path}");
        }
    }
}
