//! What each kind of step does. One that changes files makes a new tree, under a key of all that this depends on.

use std::path::Path;

use hibernal_disk::Kind;
use hibernal_image::{Action, Dialect, Files, Step, Word};
use hibernal_protocol::Env;
use hibernal_runtime::container::tree::{Copy, Edit, Input, Selection};
use serde_json::{Value, json};
use tokio_util::io::StreamReader;

use super::job::{Job, State, check_words};
use super::trees::{files_key, resolver_file};
use crate::admission::{check_exec, require};
use crate::model::SubvolumeId;
use crate::subvolumes::Scratch;
use crate::{Error, ErrorKind, Result};

/// A slash at the end stays, since it tells COPY that this is a directory.
fn resolve(base: &str, path: &str) -> String {
    let mut parts = Vec::new();
    for part in if path.starts_with('/') { "" } else { base }.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop(),
            part => parts.push(part),
        }
    }
    let is_directory = matches!(path.rsplit('/').next(), Some("" | "." | "..")) && !parts.is_empty();
    format!("/{}{}", parts.join("/"), if is_directory { "/" } else { "" })
}

fn is_url(source: &str) -> bool {
    source.starts_with("http://") || source.starts_with("https://")
}

impl Job<'_> {
    pub(super) async fn take(&self, step: &Step, state: &mut State) -> Result<()> {
        let pairs = |pairs: &[(Word, Word)]| -> Result<Env> {
            let expand = check_words(pairs.len()).map(|()| state.expander())?;
            pairs.iter().map(|(name, value)| Ok((expand(name)?, expand(value)?))).collect()
        };
        match &step.action {
            Action::Script { script, user } => {
                let ran = self.run(state, state.through_shell(script), user.clone()).await;
                state.tree =
                    ran.map_err(|error| self.in_dialect(error, script, user.clone().or(self.user(state))))?
            }
            Action::Run(argv) => state.tree = self.run(state, argv.clone(), None).await?,
            Action::Copy { .. } => self.copy(step, state).await?,
            Action::Env(new) => {
                let new = pairs(new)?;
                state.defaults.profile.env.extend(new);
            }
            Action::BuildEnv(new) => {
                let new = pairs(new)?;
                state.build_env.extend(new);
            }
            Action::Arguments(declared) => {
                let expand = check_words(declared.len()).map(|()| state.expander())?;
                for (name, default) in declared {
                    let default = default.as_ref().map(&expand).transpose()?;
                    let value =
                        self.recipe.given.get(name).cloned().or(default).or(self.globals.get(name).cloned());
                    state.arguments.extend(value.map(|value| (name.clone(), value)));
                }
            }
            Action::Workdir(word) => {
                let path = resolve(
                    state.defaults.profile.workdir.as_deref().unwrap_or_default(),
                    &state.expand(word)?,
                );
                let path = Path::new(&path).components().as_path().to_string_lossy().into_owned();
                let edit = Edit::MakeDirectories(path.clone().into(), self.user(state));
                state.tree = self.step(state, json!(edit), self.edited(state.tree, &edit)).await?;
                state.defaults.profile.workdir = Some(path);
            }
            Action::User(word) => state.defaults.profile.user = Some(state.expand(word)?),
            Action::Shell(argv) => state.shell = argv.clone(),
            Action::Skip(reason) => self.log.say(format!("this has no effect: {reason}")),
        }
        check_exec(&[], &state.variables())
    }

    /// Programs written for E2B match on these words.
    fn in_dialect(&self, error: Error, script: &str, user: Option<String>) -> Error {
        match (self.recipe.dialect, error.kind, user) {
            (Dialect::E2b, ErrorKind::UnknownUser, Some(user)) => Error::invalid(format!(
                "failed to run command '{script:.200}': command failed: unauthenticated: invalid username: '{user}'"
            )),
            _ => error,
        }
    }

    /// `None` is the sandbox's default.
    pub(super) fn user(&self, state: &State) -> Option<String> {
        state
            .defaults
            .profile
            .user
            .clone()
            .or((self.recipe.dialect == Dialect::Docker).then(|| "root".into()))
    }

    /// `None` is the user's home.
    pub(super) fn workdir(&self, state: &State) -> Option<String> {
        state
            .defaults
            .profile
            .workdir
            .clone()
            .or((self.recipe.dialect == Dialect::Docker).then(|| "/".into()))
    }

    /// Returns what `make` has made of the stage's tree, now or in an earlier build.
    pub(super) async fn step(
        &self,
        state: &State,
        parts: Value,
        make: impl Future<Output = Result<Scratch>>,
    ) -> Result<SubvolumeId> {
        let key = self.key(json!(["step", state.tree, parts]));
        if !state.skips_cache
            && let Some((tree, _)) = self.engine.cached(&key).await?
        {
            self.log.say("cached");
            return Ok(tree);
        }
        self.engine.require_room().await?;
        let tree = make.await?;
        // No step can leave the template without names, as none can under Docker.
        self.engine.edit(tree.id, &Edit::Prepare(vec![resolver_file()]), Input::None).await?;
        self.engine.keep_tree(&key, tree).await
    }

    async fn edited(&self, tree: SubvolumeId, edit: &Edit) -> Result<Scratch> {
        let tree = self.engine.begin_tree(Some(tree)).await?;
        self.unless_cancelled(self.engine.edit(tree.id, edit, Input::None)).await.map(|_| tree)
    }

    async fn copy(&self, step: &Step, state: &mut State) -> Result<()> {
        let Action::Copy { from, sources, destination, owner, mode, adds } = &step.action else {
            return Ok(());
        };
        let expand = |word: &Option<Word>| word.as_ref().map(|word| state.expand(word)).transpose();
        let (owner, destination) = (expand(owner)?, state.expand(destination)?);
        let octal = |text: String| {
            let mode = u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o7777);
            mode.ok_or_else(|| {
                Error::invalid(format!("the mode {text:?} is not an octal number such as 755"))
            })
        };
        let mode = expand(mode)?.map(octal).transpose()?;
        check_words(sources.len())?;
        let sources = sources.iter().map(state.expander()).collect::<Result<Vec<_>>>()?;
        let is_several = sources.len() > 1;
        let (urls, paths): (Vec<_>, Vec<_>) = sources.into_iter().partition(|source| *adds && is_url(source));
        let mut destination =
            self.workdir(state).map_or(destination.clone(), |workdir| resolve(&workdir, &destination));
        destination.extend((is_several && !destination.ends_with('/')).then_some('/'));
        let keeps_owners = owner.is_none() && matches!(from, Files::Of(_));
        let owner = match (owner, self.recipe.dialect) {
            // A number alone is the group's too.
            (Some(owner), _) if owner.parse::<u32>().is_ok() => Some(format!("{owner}:{owner}")),
            (None, Dialect::Docker) => Some("0:0".into()),
            (owner, _) => owner.or(self.user(state)),
        };
        let copy = |paths, unpacks| Copy {
            selection: Selection(paths),
            destination: destination.clone(),
            owner: owner.clone(),
            keeps_owners,
            mode,
            unpacks,
        };
        if !paths.is_empty() {
            let source = match self.source_of(step, state) {
                Some(name) => self.find(&name?, state.stage).await?.tree,
                None => self.uploaded(from).await?,
            };
            state.tree = self.copy_from(state, source, copy(paths, *adds)).await?;
        }
        for url in urls {
            let (source, name) =
                self.unless_cancelled(self.download(&url)).await.map_err(|error| error.context(&url))?;
            state.tree = self.copy_from(state, source.id, copy(vec![name], false)).await?;
        }
        Ok(())
    }

    /// The stage, template or image that a step copies from, if it names one.
    pub(super) fn source_of(&self, step: &Step, state: &State) -> Option<Result<String>> {
        let Action::Copy { from: Files::Of(word), .. } = &step.action else { return None };
        Some(
            word.expand(&self.globals.clone().into_iter().chain(state.variables()).collect())
                .map_err(Error::unfit),
        )
    }

    async fn uploaded(&self, from: &Files) -> Result<SubvolumeId> {
        let missing = || Error::new(ErrorKind::NotFound, "the files that it copies were not uploaded");
        let Files::Uploaded(Some(hash)) = from else { return Err(missing()) };
        Ok(self.engine.cached(&files_key(&self.caller.team, hash)).await?.ok_or_else(missing)?.0)
    }

    /// It depends on the files that it takes, and not on the others in their source.
    async fn copy_from(&self, state: &State, source: SubvolumeId, copy: Copy) -> Result<SubvolumeId> {
        let memo = self.key(json!(["digest", source, copy.selection]));
        let digest = match self.engine.cached(&memo).await? {
            Some((_, digest)) => digest,
            None => {
                let ask = Edit::Digest(Selection(copy.selection.0.clone()));
                let digest = self.unless_cancelled(self.engine.edit(source, &ask, Input::None)).await?;
                self.engine.also_cache(&memo, source, digest.clone()).await.map(|()| digest)?
            }
        };
        let parts = json!([digest, copy]);
        let edit = Edit::Copy(self.engine.pool.top(Kind::Template, source.0), copy);
        self.step(state, parts, self.edited(state.tree, &edit)).await
    }

    /// Returns a tree with the one file, and its name.
    async fn download(&self, url: &str) -> Result<(Scratch, String)> {
        let name = url.split(['?', '#']).next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
        require(!["", ".", ".."].contains(&name), || "it does not end in a file's name".into())?;
        let (data, tree) =
            (self.web.download(url).await.map_err(Error::unfit)?, self.engine.begin_tree(None).await?);
        self.engine
            .edit(tree.id, &Edit::Write(name.into()), Input::Stream(Box::pin(StreamReader::new(data))))
            .await?;
        Ok((tree, name.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_resolve_without_leaving_the_root() {
        for (path, expected) in
            [(".", "/app/"), ("a/../b", "/app/b"), ("/x/", "/x/"), ("../../..", "/"), ("./a.", "/app/a.")]
        {
            assert_eq!(resolve("/app", path), expected);
        }
    }
}
