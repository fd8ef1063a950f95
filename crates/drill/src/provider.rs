//! What the drill needs of a provider.

use anyhow::{Result, ensure};

/// For a POSIX shell.
#[derive(Debug, Clone, Default)]
pub struct Script {
    pub text: String,
    /// With this, a second try must not run it again.
    pub key: Option<&'static str>,
    /// The client drops its connection as soon as it has seen this on a whole line of standard output.
    pub hang_up_at: Option<&'static str>,
}

#[derive(Debug, Default)]
pub struct Ran {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub end: End,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub enum End {
    #[default]
    HungUp,
    Code(i32),
    /// The provider has said that an earlier try may have run, and has run nothing.
    Unknown,
}

#[expect(async_fn_in_trait, reason = "the drill runs on one thread")]
pub trait Provider {
    /// Returns the id.
    async fn create(&self) -> Result<String>;
    async fn run(&self, id: &str, script: &Script) -> Result<Ran>;
    async fn upload(&self, id: &str, path: &str, data: &[u8]) -> Result<()>;
    /// `keep_memory` is a wish, which a provider may be unable to refuse.
    async fn pause(&self, id: &str, keep_memory: bool) -> Result<()>;
    /// Returns once the sandbox's timeout has run out and paused it.
    async fn time_out(&self, id: &str) -> Result<()>;
    /// Connects again to a sandbox that may not be paused.
    async fn resume(&self, id: &str) -> Result<()>;
    /// One that is gone is no error.
    async fn remove(&self, id: &str) -> Result<()>;
    /// The drill's sandboxes that exist, including any whose create was never answered.
    async fn strays(&self) -> Result<Vec<String>>;
}

impl Script {
    pub(crate) fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub(crate) fn has_seen_enough(&self, ran: &Ran) -> bool {
        self.hang_up_at.is_some_and(|mark| ran.stdout.ends_with(b"\n") && ran.text().contains(mark))
    }
}

impl Ran {
    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).trim().into()
    }

    pub(crate) fn success(self) -> Result<String> {
        let complaint = String::from_utf8_lossy(&self.stderr[self.stderr.len().saturating_sub(300)..]);
        let how = if let End::Code(code) = self.end {
            format!("with code {code}")
        } else {
            "without a result".into()
        };
        ensure!(self.end == End::Code(0), "it ended {how}: {}", complaint.trim());
        Ok(self.text())
    }
}

/// As a POSIX shell needs it.
pub(crate) fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
