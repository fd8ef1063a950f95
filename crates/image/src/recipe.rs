//! What a build does, whether a Dockerfile or an SDK has said it.

use crate::{Login, Variables, Word};

#[derive(Debug, Clone, Default)]
pub struct Recipe {
    pub dialect: Dialect,
    /// Those that FROM can use, each with its default.
    pub arguments: Vec<(String, Option<Word>)>,
    /// The last is the result. Of the others, only those that it needs are built.
    pub stages: Vec<Stage>,
    /// Values for arguments.
    pub given: Variables,
    /// Every step has these without declaring them, and the template does not.
    pub ambient: Variables,
    pub logins: Vec<Login>,
    pub no_cache: bool,
    /// Asks the registry again what an image's name stands for.
    pub pull: bool,
    pub start: Option<Start>,
    pub docker: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Dialect {
    /// Unless told otherwise, a step runs as root in `/`, and root owns what is copied.
    #[default]
    Docker,
    /// It runs as the sandbox's default user in that user's home, and that user owns what is copied.
    E2b,
}

/// Shell commands.
#[derive(Debug, Clone)]
pub struct Start {
    pub command: Option<String>,
    pub ready: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Stage {
    pub name: Option<String>,
    pub base: Base,
    pub steps: Vec<Step>,
}

#[derive(Debug, Clone)]
pub enum Base {
    /// An earlier stage, `scratch`, a template, or else an image.
    Any(Word),
    Template(String),
    Image(String),
}

#[derive(Debug, Clone)]
pub struct Step {
    /// By which an error names it.
    pub name: String,
    /// As its author wrote it.
    pub text: String,
    /// Neither this step nor any later one comes from the cache.
    pub force: bool,
    pub action: Action,
}

#[derive(Debug, Clone)]
pub enum Action {
    /// Through the stage's shell.
    Script {
        script: String,
        user: Option<String>,
    },
    Run(Vec<String>),
    Copy {
        from: Files,
        sources: Vec<Word>,
        destination: Word,
        owner: Option<Word>,
        mode: Option<Word>,
        /// As ADD does, it fetches URLs and unpacks tars.
        adds: bool,
    },
    Env(Vec<(Word, Word)>),
    /// For the later steps and the start command alone.
    BuildEnv(Vec<(Word, Word)>),
    Arguments(Vec<(String, Option<Word>)>),
    Workdir(Word),
    User(Word),
    Shell(Vec<String>),
    /// It has no effect, for this reason.
    Skip(&'static str),
}

#[derive(Debug, Clone)]
pub enum Files {
    /// Those that were uploaded under this hash.
    Uploaded(Option<String>),
    /// As for [`Base::Any`], or a stage's number.
    Of(Word),
}

impl Recipe {
    /// The template is the image as it is now.
    pub fn of_image(reference: String) -> Self {
        let stage = Stage { name: None, base: Base::Image(reference), steps: Vec::new() };
        Self { stages: vec![stage], pull: true, ..Self::default() }
    }
}
