//! Following a recipe: its stages, and the template that comes of the last.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use hibernal_disk::Kind;
use hibernal_image::{Base, Dialect, Recipe, Start, Web, Word, architecture};
use hibernal_protocol::{DEFAULT_PATH, Env};
use serde_json::{Value, json};

use super::Running;
use super::log::Log;
use crate::cache::Key;
use crate::isolation::check_features;
use crate::model::{DEFAULT_TAG, Defaults, Profile, Service, Size, SubvolumeId, Template};
use crate::sandbox::revision_of;
use crate::{Caller, Engine, Error, ErrorKind, Result, admission, templates};

const MOST_WORDS: usize = 256;
/// These need no ARG, in upper or lower case.
const PROXIES: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY"];
const START_SERVICE: &str = "start";
const READY_WITHIN: Duration = Duration::from_mins(10);
/// What a start command without a ready command is given to fail in.
const UNWATCHED_START: &str = "sleep 1";
/// The names of the steps before the first and after the last, as E2B's SDKs know them.
const BASE_STEP: &str = "base";
const FINAL_STEP: &str = "finalize";

pub(super) struct Job<'a> {
    pub(super) engine: &'a Arc<Engine>,
    pub(super) caller: &'a Caller,
    pub(super) running: &'a Running,
    pub(super) log: &'a Log,
    pub(super) recipe: &'a Recipe,
    /// The values of the arguments that come before the first stage.
    pub(super) globals: Env,
    pub(super) web: Web,
    built: parking_lot::Mutex<HashMap<usize, State>>,
}

/// How a stage stands.
#[derive(Clone)]
pub(super) struct State {
    /// The index of the stage.
    pub(super) stage: usize,
    /// A template, or a tree in the cache. The same id is always the same files.
    pub(super) tree: SubvolumeId,
    pub(super) defaults: Defaults,
    pub(super) arguments: Env,
    pub(super) build_env: Env,
    pub(super) shell: Vec<String>,
    pub(super) skips_cache: bool,
}

impl State {
    /// Those that a command gets.
    pub(super) fn variables(&self) -> Env {
        [&self.arguments, &self.defaults.profile.env, &self.build_env]
            .into_iter()
            .flat_map(Env::clone)
            .collect()
    }

    pub(super) fn expand(&self, word: &Word) -> Result<String> {
        self.expander()(word)
    }

    pub(super) fn expander(&self) -> impl Fn(&Word) -> Result<String> + use<> {
        let mut variables = self.variables();
        variables.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        move |word| word.expand(&variables).map_err(Error::unfit)
    }

    pub(super) fn through_shell(&self, script: &str) -> Vec<String> {
        self.shell.iter().cloned().chain([script.into()]).collect()
    }
}

/// The caller holds `template_use`.
pub(super) async fn run(
    engine: &Arc<Engine>,
    caller: &Caller,
    running: &Running,
    recipe: Recipe,
) -> Result<()> {
    let (log, globals) = (&running.log, globals(&recipe)?);
    let job = Job {
        engine,
        caller,
        running,
        log,
        recipe: &recipe,
        globals,
        web: Web::new(&engine.settings.private_hosts, &engine.settings.egress),
        built: Default::default(),
    };
    let last =
        recipe.stages.len().checked_sub(1).ok_or_else(|| Error::invalid("there is nothing to build on"))?;
    let state = job.stage(last).await?;
    let (build, template) = (&running.build, job.finalize(state).await?);
    job.unless_cancelled(async { Ok(()) }).await?;
    engine.put_tags(&template, &build.name, &build.tags, &build.id).await.map(drop)
}

fn globals(recipe: &Recipe) -> Result<Env> {
    let platform = [
        ("PLATFORM", format!("linux/{}", architecture())),
        ("OS", "linux".into()),
        ("ARCH", architecture().into()),
    ];
    let named = |(name, value): (&str, String)| {
        ["TARGET", "BUILD"].map(|side| (format!("{side}{name}"), value.clone()))
    };
    let mut globals: Env = platform.into_iter().flat_map(named).collect();
    check_words(recipe.arguments.len())?;
    for (name, default) in &recipe.arguments {
        let default = default.as_ref().map(|word| word.expand(&globals)).transpose().map_err(Error::unfit)?;
        globals.extend(recipe.given.get(name).cloned().or(default).map(|value| (name.clone(), value)));
    }
    admission::check_exec(&[], &globals).map(|()| globals)
}

/// Each may expand to 128 KiB.
pub(super) fn check_words(count: usize) -> Result<()> {
    admission::require(count <= MOST_WORDS, || {
        format!("one step names at most {MOST_WORDS} variables or files")
    })
}

impl Job<'_> {
    pub(super) fn key(&self, parts: Value) -> Key {
        Key::new(&self.caller.team, parts)
    }

    /// Only for work that leaves nothing behind when it is dropped.
    pub(super) async fn unless_cancelled<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.running.unless_cancelled(self.engine, work).await
    }

    /// Builds a stage, and each that it needs when it comes to need it.
    async fn stage(&self, index: usize) -> Result<State> {
        // Each waits for the one after it, with its state and the count of steps that it has taken.
        let mut unfinished: Vec<(usize, Option<(State, usize)>)> = vec![(index, None)];
        while let Some((index, progress)) = unfinished.pop() {
            let stage = &self.recipe.stages[index];
            let step = progress.as_ref().and_then(|(_, taken)| stage.steps.get(*taken));
            let source = match (&progress, step, &stage.base) {
                (None, _, Base::Any(word)) => word.expand(&self.globals).ok(),
                (Some((state, _)), Some(step), _) => self.source_of(step, state).and_then(Result::ok),
                _ => None,
            };
            let needed = source.and_then(|name| self.stage_named(&name, index));
            if let Some(needed) = needed.filter(|needed| !self.built.lock().contains_key(needed)) {
                unfinished.extend([(index, progress), (needed, None)]);
                continue;
            }
            match (progress, step) {
                (None, _) => unfinished.push((index, Some((self.base(index).await?, 0)))),
                (Some((mut state, taken)), Some(step)) => {
                    self.log.begin(&step.name, &step.text);
                    self.unless_cancelled(async { Ok(()) }).await?;
                    state.skips_cache |= step.force;
                    self.take(step, &mut state).boxed().await?;
                    unfinished.push((index, Some((state, taken + 1))));
                }
                (Some((state, _)), None) => _ = self.built.lock().insert(index, state),
            }
        }
        Ok(self.built.lock()[&index].clone())
    }

    async fn base(&self, index: usize) -> Result<State> {
        let base = &self.recipe.stages[index].base;
        let name = match base {
            Base::Any(word) => word.expand(&self.globals).map_err(Error::unfit)?,
            Base::Template(name) | Base::Image(name) => name.clone(),
        };
        self.log.begin(BASE_STEP, &format!("FROM {name}"));
        let mut base = match base {
            Base::Any(_) => self.find(&name, index).boxed().await?,
            Base::Template(_) => self.of_template(self.template(&name).await?).await?,
            Base::Image(_) => self.of_image(&name).boxed().await?,
        };
        let proxies = self
            .recipe
            .given
            .clone()
            .into_iter()
            .filter(|(name, _)| PROXIES.contains(&&*name.to_uppercase()));
        base.arguments.extend(proxies.chain(self.recipe.ambient.clone()));
        Ok(State { stage: index, ..base })
    }

    fn stage_named(&self, name: &str, limit: usize) -> Option<usize> {
        (0..limit).rfind(|index| {
            self.recipe.stages[*index].name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name))
                || name == index.to_string()
        })
    }

    /// A stage before `limit`, nothing at all, a template, or else an image.
    pub(super) async fn find(&self, name: &str, limit: usize) -> Result<State> {
        if let Some(state) =
            self.stage_named(name, limit).and_then(|index| self.built.lock().get(&index).cloned())
        {
            return Ok(state);
        }
        if name == "scratch" {
            let profile = Profile { user: Some("root".into()), ..Profile::default() };
            return Ok(
                self.begin(self.prepared(None, &profile).await?, Defaults { profile, ..Defaults::default() })
            );
        }
        // Otherwise each build of "node" from "node" would pile on the one before.
        let (build, (base, tag)) = (&self.running.build, templates::split(name));
        let is_own = build.name == base && build.tags.iter().any(|own| own == tag.unwrap_or(DEFAULT_TAG));
        match self.template(name).await {
            Ok(template) if !is_own || crate::is_built_in(name) => self.of_template(template).await,
            Err(error) if error.kind != ErrorKind::NotFound => Err(error),
            _ => self.of_image(name).await,
        }
    }

    async fn template(&self, name: &str) -> Result<Template> {
        match self.engine.template(self.caller, name).await {
            Err(error) if error.kind == ErrorKind::NotFound && crate::is_built_in(name) => {
                self.log.say(format!("{name} has to be built first, which takes a few minutes"));
                self.unless_cancelled(self.engine.await_built_in(self.caller, name, Some(self.running))).await
            }
            found => found,
        }
    }

    async fn of_template(&self, template: Template) -> Result<State> {
        self.engine.fetch_seed(&self.engine.seed_of_template(template.clone())).await?;
        Ok(self.begin(template.id, template.defaults))
    }

    async fn of_image(&self, reference: &str) -> Result<State> {
        let (tree, profile) = self.pull(reference).await?;
        Ok(self.begin(tree, Defaults { profile, ..Defaults::default() }))
    }

    fn begin(&self, tree: SubvolumeId, defaults: Defaults) -> State {
        let shell = match self.recipe.dialect {
            Dialect::Docker => ["/bin/sh", "-c"].map(String::from).into(),
            Dialect::E2b => ["/bin/bash", "-l", "-c"].map(String::from).into(),
        };
        let (arguments, build_env) = Default::default();
        State { stage: 0, tree, defaults, arguments, build_env, shell, skips_cache: self.recipe.no_cache }
    }

    async fn finalize(&self, mut state: State) -> Result<Template> {
        let (engine, build) = (self.engine, &self.running.build);
        self.log.begin(FINAL_STEP, &format!("template {}", build.name));
        if let Some(Start { command, ready }) = &self.recipe.start {
            let argv = state.through_shell(command.as_deref().unwrap_or("true"));
            let ready = Some(state.through_shell(ready.as_deref().unwrap_or(UNWATCHED_START)));
            admission::check_exec(&argv, &state.build_env)?;
            let secret = engine.keys.derive(&json!(["start", state.build_env]).to_string()).to_string();
            let revision = revision_of(json!([argv, ready, secret]));
            let service = Service { revision, argv, cwd: None, user: None, sealed_env: None, ready };
            state.defaults.services.insert(START_SERVICE.into(), service);
        }
        let State { tree, defaults: mut own, build_env, .. } = state;
        (own.cpus, own.memory, own.disk) =
            (build.cpus.or(own.cpus), build.memory.or(own.memory), build.disk.or(own.disk));
        own.docker |= self.recipe.docker;
        let recipe = Some(self.key(json!(["template", tree, own])).text);
        // Only now, since it comes out differently each time.
        if let Some(start) = own.services.get_mut(START_SERVICE).filter(|_| self.recipe.start.is_some()) {
            start.sealed_env = Some(engine.keys.seal(&build.team, &build_env)?);
        }
        let mut known = engine.catalog.templates(&build.team).await?.into_iter();
        let template = match known.find(|template| template.recipe == recipe).filter(|_| !state.skips_cache) {
            Some(template) if engine.holds(template.id).await? => template,
            _ => {
                let copy = engine.copy(tree, Kind::Template).await?;
                let size = Size(engine.with_pool(move |pool| pool.size_of(tree.0)).await?);
                engine.add_template(copy, size, &build.team, &build.name, own, recipe).await?
            }
        };
        let isolation = engine.settings.default_isolation;
        if !template.defaults.services.is_empty()
            && check_features(isolation, template.defaults.docker, &[]).is_ok()
        {
            self.log.say("starting it, until it is ready");
            engine
                .warm(&template, isolation, READY_WITHIN, &self.running.cancelled, &|data| {
                    self.log.output(data)
                })
                .await?;
        }
        Ok(template)
    }
}
