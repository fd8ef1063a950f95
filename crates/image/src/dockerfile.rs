//! From a Dockerfile to a recipe.

use anyhow::{Context, Result, bail, ensure};
use parse_dockerfile::{Command, Flag, FromInstruction, Instruction, Source, UnescapedString};

use crate::{Action, Base, Files, Recipe, Stage, Step, Word};

pub const MAX_BYTES: usize = 1 << 20;
const MAX_INSTRUCTIONS: usize = 1000;
const LONGEST_TEXT: usize = 200;
const NOT_STARTED: &str = "a sandbox runs no command of its own; give the template a start command";

pub(crate) fn unsupported(what: &str) -> String {
    format!("{what} is not supported; build the image with Docker, and use \"hibernal template import\"")
}

/// `context` is the hash of the files that COPY takes from, and `target` the stage that is wanted if not the last.
pub fn parse(text: &str, context: Option<&str>, target: Option<&str>) -> Result<Recipe> {
    ensure!(text.len() <= MAX_BYTES, "a Dockerfile has at most {} MiB", MAX_BYTES >> 20);
    ensure!(!text.contains('\0'), "the Dockerfile is not UTF-8; save it in that encoding");
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let parsed = parse_dockerfile::parse(&text).map_err(|error| {
        let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default().trim();
        anyhow::anyhow!("the Dockerfile is malformed: {error}: {:?}", shorten(line))
    })?;
    ensure!(
        parsed.instructions.len() <= MAX_INSTRUCTIONS,
        "a Dockerfile has at most {MAX_INSTRUCTIONS} instructions"
    );
    let escape = parsed.parser_directives.escape.as_ref().map_or('\\', |escape| escape.value.value);
    let (reader, mut recipe) = (Reader { escape, context }, Recipe::default());
    for instruction in &parsed.instructions {
        let (before, rest) = text.split_at(start_of(instruction));
        let (name, written) =
            (format!("line {}", before.matches('\n').count() + 1), shorten(&reader.join(rest)));
        let place = || format!("{name} of the Dockerfile");
        if let Instruction::From(from) = instruction {
            recipe.stages.push(reader.stage(from).with_context(place)?);
            continue;
        }
        match (reader.action(instruction).with_context(place)?, recipe.stages.last_mut()) {
            (action, Some(stage)) => stage.steps.push(Step { name, text: written, force: false, action }),
            (Action::Arguments(arguments), None) => recipe.arguments.extend(arguments),
            _ => bail!("{}: only ARG may come before FROM", place()),
        }
    }
    if let Some(target) = target {
        let is_it = |stage: &Stage| stage.name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(target));
        let last = recipe
            .stages
            .iter()
            .position(is_it)
            .with_context(|| format!("the Dockerfile has no stage {target:?}"))?;
        recipe.stages.truncate(last + 1);
    }
    Ok(recipe)
}

fn shorten(text: &str) -> String {
    let plain = text.split_whitespace().collect::<Vec<_>>().join(" ");
    if plain.chars().count() > LONGEST_TEXT { format!("{plain:.LONGEST_TEXT$}…") } else { plain }
}

fn start_of(instruction: &Instruction<'_>) -> usize {
    let keyword = match instruction {
        Instruction::Add(it) => &it.add,
        Instruction::Arg(it) => &it.arg,
        Instruction::Cmd(it) => &it.cmd,
        Instruction::Copy(it) => &it.copy,
        Instruction::Entrypoint(it) => &it.entrypoint,
        Instruction::Env(it) => &it.env,
        Instruction::Expose(it) => &it.expose,
        Instruction::From(it) => &it.from,
        Instruction::Healthcheck(it) => &it.healthcheck,
        Instruction::Label(it) => &it.label,
        Instruction::Maintainer(it) => &it.maintainer,
        Instruction::Onbuild(it) => &it.onbuild,
        Instruction::Run(it) => &it.run,
        Instruction::Shell(it) => &it.shell,
        Instruction::Stopsignal(it) => &it.stopsignal,
        Instruction::User(it) => &it.user,
        Instruction::Volume(it) => &it.volume,
        Instruction::Workdir(it) => &it.workdir,
        _ => return 0,
    };
    keyword.span.start
}

fn texts(arguments: &[UnescapedString<'_>]) -> Vec<String> {
    arguments.iter().map(|argument| argument.value.to_string()).collect()
}

fn require_known(instruction: &str, flags: &[Flag<'_>], known: &[&str]) -> Result<()> {
    let unknown = flags.iter().find(|flag| !known.contains(&&*flag.name.value));
    unknown.map_or(Ok(()), |flag| bail!(unsupported(&format!("{instruction} --{}", flag.name.value))))
}

struct Reader<'a> {
    escape: char,
    context: Option<&'a str>,
}

impl Reader<'_> {
    fn word(&self, raw: &str) -> Word {
        Word::new(raw, self.escape)
    }

    /// The first line with those that continue it, between which there may be comments.
    fn join(&self, text: &str) -> String {
        let mut joined = String::new();
        let is_text = |line: &str| !matches!(line.trim_start().chars().next(), None | Some('#'));
        for (_, line) in text.lines().enumerate().filter(|(index, line)| *index == 0 || is_text(line)) {
            match line.trim_end_matches([' ', '\t']).strip_suffix(self.escape) {
                Some(part) => joined += part,
                None => return joined + line,
            }
        }
        joined
    }

    fn stage(&self, from: &FromInstruction<'_>) -> Result<Stage> {
        require_known("FROM", &from.options, &["platform"])?;
        for platform in from.options.iter().filter_map(|flag| Some(&flag.value.as_ref()?.value)) {
            let is_ours =
                platform.contains('$') || platform.split('/').any(|part| part == crate::architecture());
            ensure!(is_ours, "this server runs linux/{}, and not {platform}", crate::architecture());
        }
        let name = from.as_.as_ref().map(|(_, name)| name.value.to_string());
        Ok(Stage { name, base: Base::Any(self.word(&from.image.value)), steps: Vec::new() })
    }

    fn action(&self, instruction: &Instruction<'_>) -> Result<Action> {
        Ok(match instruction {
            Instruction::Run(run) => {
                require_known("RUN", &run.options, &[])?;
                ensure!(run.here_docs.is_empty(), unsupported("a here-document"));
                match &run.arguments {
                    Command::Exec(argv) => Action::Run(texts(&argv.value)),
                    Command::Shell(script) => Action::Script { script: self.join(script.value), user: None },
                    _ => bail!(unsupported("this form of RUN")),
                }
            }
            Instruction::Copy(copy) => {
                require_known("COPY", &copy.options, &["from", "chown", "chmod", "link"])?;
                self.copy(&copy.options, &copy.src, &copy.dest, false)?
            }
            Instruction::Add(add) => {
                require_known("ADD", &add.options, &["chown", "chmod", "link"])?;
                self.copy(&add.options, &add.src, &add.dest, true)?
            }
            Instruction::Env(env) => Action::Env(self.pairs(&env.arguments.value)?),
            Instruction::Arg(arg) => {
                let argument = |word: &String| match word.split_once('=') {
                    Some((name, default)) => (name.into(), Some(self.word(default))),
                    None => (word.clone(), None),
                };
                Action::Arguments(
                    Word::split(&arg.arguments.value, self.escape).iter().map(argument).collect(),
                )
            }
            Instruction::Workdir(workdir) => Action::Workdir(self.word(workdir.arguments.value.trim())),
            Instruction::User(user) => Action::User(self.word(user.arguments.value.trim())),
            Instruction::Shell(shell) => Action::Shell(texts(&shell.arguments)),
            Instruction::Cmd(_)
            | Instruction::Entrypoint(_)
            | Instruction::Healthcheck(_)
            | Instruction::Stopsignal(_) => Action::Skip(NOT_STARTED),
            Instruction::Expose(_) => Action::Skip("every port of a sandbox can be reached"),
            Instruction::Volume(_) => Action::Skip("all of a sandbox's files persist"),
            Instruction::Label(_) | Instruction::Maintainer(_) => Action::Skip("a template has no labels"),
            Instruction::Onbuild(_) => bail!(unsupported("ONBUILD")),
            _ => bail!(unsupported("this instruction")),
        })
    }

    fn pairs(&self, line: &str) -> Result<Vec<(Word, Word)>> {
        let words = Word::split(line, self.escape);
        let pairs = match words.first() {
            // The old form, in which the value is the rest of the line.
            Some(name) if !name.contains('=') => vec![line.trim().split_once(char::is_whitespace)],
            _ => words.iter().map(|word| word.split_once('=')).collect(),
        };
        let pair = |pair: Option<(&str, &str)>| {
            pair.map(|(name, value)| (self.word(name), self.word(value.trim_start())))
        };
        pairs
            .into_iter()
            .map(pair)
            .collect::<Option<_>>()
            .context("ENV takes NAME=VALUE; put a value with spaces in quotes")
    }

    fn copy(
        &self,
        flags: &[Flag<'_>],
        sources: &[Source<'_>],
        to: &UnescapedString<'_>,
        adds: bool,
    ) -> Result<Action> {
        let flag =
            |name| Some(self.word(&flags.iter().find(|flag| flag.name.value == name)?.value.as_ref()?.value));
        let source = |source: &Source<'_>| match source {
            Source::Path(path)
                if adds && (path.value.starts_with("git@") || path.value.contains(".git#")) =>
            {
                bail!(unsupported("ADD from a Git repository"))
            }
            Source::Path(path) => Ok(self.word(&path.value)),
            _ => bail!(unsupported("a here-document")),
        };
        Ok(Action::Copy {
            from: flag("from").map_or(Files::Uploaded(self.context.map(Into::into)), Files::Of),
            sources: sources.iter().map(source).collect::<Result<_>>()?,
            destination: self.word(&to.value),
            owner: flag("chown"),
            mode: flag("chmod"),
            adds,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "ARG V=1\nFROM a AS one\nRUN x \\\n  # note\n\n  && y\nENV A=\"b c\" \\\n D=e\nCOPY [\"a b\", \"/c\"]\nFROM one\n";

    fn read(text: &str) -> String {
        parse(text, None, None).map_or_else(|error| format!("{error:#}"), |recipe| format!("{recipe:?}"))
    }

    #[test]
    fn file_from_any_editor_reads_like_a_clean_one() {
        assert!(
            read(CLEAN).contains(r#"script: "x   && y""#) && read(CLEAN).contains(r#"raw: "a b""#),
            "{}",
            read(CLEAN)
        );
        for saved in [
            CLEAN.replace('\n', "\r\n"),
            format!("\u{feff}{CLEAN}"),
            CLEAN.trim_end().into(),
            CLEAN.replace("\\\n", "\\ \n"),
        ] {
            assert_eq!(read(&saved).replace("\\\\ ", "\\\\"), read(CLEAN), "{saved:?}");
        }
    }

    #[test]
    fn what_is_not_supported_is_named_with_its_line() {
        for (line, name) in [
            ("RUN --mount=type=cache,target=/x true", "RUN --mount"),
            ("RUN <<END\ntrue\nEND", "here-document"),
            ("COPY --parents a b", "COPY --parents"),
            ("ONBUILD RUN true", "ONBUILD"),
            ("FETCH x", "FETCH"),
            ("ENV A=b c", "NAME=VALUE"),
        ] {
            let complaint = read(&format!("FROM a\n{line}\n"));
            assert!(complaint.contains(name) && complaint.contains("line 2"), "{complaint}");
        }
    }
}
