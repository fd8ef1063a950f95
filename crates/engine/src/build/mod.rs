//! Making templates. A build is recorded, then given its recipe, and then runs whether or not anybody listens.

mod built_in;
mod first_use;
mod images;
mod job;
mod log;
mod run;
mod steps;
mod trees;

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use hibernal_catalog::{Change, TemplateChange};
use hibernal_image::Recipe;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub use self::built_in::{BASE_TEMPLATE, DOCKER_TEMPLATE, INTERPRETER_PORTS, is_built_in};
pub use self::first_use::is_interpreter_image;
use self::log::Log;
use crate::locks::Locks;
use crate::model::{Build, BuildId, BuildState, LogLine, NodeId, TeamId};
use crate::{Caller, Engine, Error, ErrorKind, Result, WantedResources};

const MAX_DESCRIPTION: usize = 64 << 10;
const KEPT_BUILDS: u32 = 1000;
/// For each team.
const MOST_RUNNING: usize = 64;

#[derive(Debug)]
pub(crate) struct Builds {
    running: Mutex<HashMap<BuildId, Arc<Running>>>,
    /// For the steps that run commands.
    places: Semaphore,
    /// A team with a quota of CPUs or memory runs one of those at a time.
    turns: Locks<TeamId>,
}

#[derive(Debug)]
struct Running {
    build: Build,
    log: Log,
    cancelled: CancellationToken,
    /// Its outcome is in the catalog.
    ended: CancellationToken,
}

enum Work {
    Recipe(Box<Recipe>),
    BuiltIn { no_cache: bool },
}

impl Builds {
    pub(crate) fn new(cpus: u32) -> Self {
        Self { running: Mutex::default(), places: Semaphore::new(2 * cpus as usize), turns: Locks::default() }
    }

    fn find(&self, id: &str) -> Option<Arc<Running>> {
        self.running.lock().values().find(|running| running.build.id.as_str() == id).cloned()
    }

    fn count_of(&self, team: &TeamId) -> usize {
        self.running.lock().values().filter(|running| running.build.team == *team).count()
    }

    fn named(&self, team: &TeamId, name: &str) -> Vec<Arc<Running>> {
        let running = self.running.lock();
        running
            .values()
            .filter(|running| running.build.team == *team && running.build.name == name)
            .cloned()
            .collect()
    }

    pub(crate) fn cancel_all(&self, team: &TeamId, name: &str) {
        self.named(team, name).iter().for_each(|running| running.cancelled.cancel());
    }
}

impl Running {
    async fn unless_cancelled<T>(&self, engine: &Engine, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.cancelled.run_until_cancelled(work).await.unwrap_or_else(|| {
            match engine.stopping.is_cancelled() {
                true => Err(Error::shutting_down()),
                false => Err(Error::new(ErrorKind::Interrupted, "the build was cancelled")),
            }
        })
    }
}

fn put(build: &Build, log: Vec<LogLine>) -> Change {
    Change::Templates(TemplateChange::PutBuild(build.clone(), log))
}

impl Engine {
    /// `reference` is `name[:tag]`, and `resources` are the defaults of the template's sandboxes.
    pub async fn request_build(
        &self,
        caller: &Caller,
        reference: &str,
        tags: Vec<String>,
        resources: WantedResources,
    ) -> Result<Build> {
        self.request_described_build(caller, reference, tags, resources, Default::default()).await
    }

    pub async fn request_described_build(
        &self,
        caller: &Caller,
        reference: &str,
        tags: Vec<String>,
        resources: WantedResources,
        description: serde_json::Value,
    ) -> Result<Build> {
        self.require_builder(&caller.team)?;
        crate::admission::require(description.to_string().len() <= MAX_DESCRIPTION, || {
            format!("a template's settings have at most {} KiB", MAX_DESCRIPTION >> 10)
        })?;
        let (name, tags) = self.admit_name(&caller.team, reference, tags).await?;
        self.grant(resources, self.default_resources()).await?;
        let (WantedResources { cpus, memory, disk }, team, now) =
            (resources, caller.team.clone(), Timestamp::now());
        let state = BuildState::Waiting;
        let build = Build {
            id: BuildId::random(),
            team: team.clone(),
            node: Some(self.node.clone()),
            name,
            tags,
            cpus,
            memory,
            disk,
            state,
            description,
            created_at: now,
            changed_at: now,
        };
        let trim = Change::Templates(TemplateChange::TrimBuilds { team, keep: KEPT_BUILDS });
        self.catalog.commit(vec![put(&build, Vec::new()), trim]).await?;
        Ok(build)
    }

    pub async fn start_build(self: &Arc<Self>, caller: &Caller, id: &str, recipe: Recipe) -> Result<Build> {
        self.launch(caller, id, Work::Recipe(recipe.into())).await.map(|running| running.build.clone())
    }

    /// It is boxed since a build may need a built-in template, and so launch another.
    fn launch(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        work: Work,
    ) -> BoxFuture<'static, Result<Arc<Running>>> {
        let (engine, caller, id) = (self.clone(), caller.clone(), id.to_owned());
        let launch = async move {
            let _alone = engine.cache_locks.lock(id.clone()).await;
            let build = engine.build(&caller, &id).await?;
            if build.state != BuildState::Waiting {
                return Err(Error::new(ErrorKind::Conflict, "the build has been started already"));
            }
            if engine.builds.count_of(&caller.team) >= MOST_RUNNING {
                return Err(Error::new(
                    ErrorKind::Exhausted,
                    format!("{MOST_RUNNING} builds are running, which is the limit"),
                ));
            }
            engine.require_room().await?;
            let build = Build {
                state: BuildState::Building,
                node: Some(engine.node.clone()),
                changed_at: Timestamp::now(),
                ..build
            };
            let running = Running {
                build,
                log: Log::default(),
                cancelled: engine.stopping.child_token(),
                ended: Default::default(),
            };
            let running = Arc::new(running);
            engine.builds.running.lock().insert(running.build.id.clone(), running.clone());
            // So that a template which it needs is built here too.
            engine.tasks.spawn(crate::after_hops(
                crate::cluster::SETTLED,
                engine.clone().see_through(caller, running.clone(), work),
            ));
            Ok(running)
        };
        launch.boxed()
    }

    async fn see_through(self: Arc<Self>, caller: Caller, running: Arc<Running>, work: Work) {
        let outcome = async {
            self.catalog.commit(vec![put(&running.build, Vec::new())]).await?;
            let _in_use = self.template_use.read().await;
            match work {
                Work::Recipe(recipe) => job::run(&self, &caller, &running, *recipe).await,
                Work::BuiltIn { no_cache } => built_in::run(&self, &caller, &running, no_cache).await,
            }
        };
        let state = outcome.await.map_or_else(|error| running.log.fail(&error), |()| BuildState::Ready);
        let build = Build { state, changed_at: Timestamp::now(), ..running.build.clone() };
        // Its name may have been removed meanwhile.
        if matches!(self.catalog.build(&build.team, build.id.as_str()).await, Ok(Some(_)))
            && let Err(error) = self.catalog.commit(vec![put(&build, running.log.since(0))]).await
        {
            tracing::warn!("cannot record the end of a build: {error}");
        }
        self.janitor.look_for_unused_templates();
        self.builds.running.lock().remove(&build.id);
        running.ended.cancel();
    }

    pub async fn cancel_build(&self, caller: &Caller, id: &str) -> Result<Build> {
        self.build(caller, id).await?;
        if let Some(running) = self.builds.find(id) {
            running.cancelled.cancel();
            running.ended.cancelled().await;
        }
        self.build(caller, id).await
    }

    pub async fn build(&self, caller: &Caller, id: &str) -> Result<Build> {
        let build = self.build_on_any_node(caller, id).await?;
        let is_open = matches!(build.state, BuildState::Waiting | BuildState::Building);
        if is_open && let Some(node) = self.other_builder(&build).await? {
            self.require_node(&node)?;
        }
        Ok(build)
    }

    /// Its node, if that is another and has been serving since before the build's last change.
    async fn other_builder(&self, build: &Build) -> Result<Option<NodeId>> {
        let (Some(cluster), Some(node)) = (&self.cluster, build.node.as_ref().filter(|it| **it != self.node))
        else {
            return Ok(None);
        };
        self.read_members(cluster).await?;
        Ok(cluster.member(node).filter(|it| it.is_serving() && it.life <= build.changed_at).map(|it| it.node))
    }

    async fn build_on_any_node(&self, caller: &Caller, id: &str) -> Result<Build> {
        // In this order, since a build is recorded as ended before it stops being known to run.
        if let Some(running) = self.builds.find(id).filter(|running| running.build.team == caller.team) {
            return Ok(running.build.clone());
        }
        let missing = || Error::new(ErrorKind::NotFound, format!("build {id:?} was not found"));
        let mut build = self.catalog.build(&caller.team, id).await?.ok_or_else(missing)?;
        if build.state == BuildState::Building && self.builds.find(id).is_none() {
            // It may have begun and ended since the first look.
            build = self.catalog.build(&caller.team, id).await?.ok_or_else(missing)?;
        }
        if build.state == BuildState::Building
            && self.builds.find(id).is_none()
            && self.other_builder(&build).await?.is_none()
        {
            build.state =
                BuildState::Failed { step: None, message: "the server stopped during the build".into() };
        }
        Ok(build)
    }

    /// Of one name, or of all. Newest first.
    pub async fn builds(&self, caller: &Caller, name: Option<&str>) -> Result<Vec<Build>> {
        let mut all = self.catalog.builds(&caller.team, name).await?;
        for build in
            all.iter_mut().filter(|build| matches!(build.state, BuildState::Waiting | BuildState::Building))
        {
            *build = self.build_on_any_node(caller, build.id.as_str()).await?;
        }
        Ok(all)
    }

    /// With the lines after the first `offset`. If the build has ended, these are all the rest.
    pub async fn build_log(&self, caller: &Caller, id: &str, offset: usize) -> Result<(Build, Vec<LogLine>)> {
        let (running, build) = (self.builds.find(id), self.build(caller, id).await?);
        let lines = match running {
            Some(running) => running.log.since(offset),
            None => self.catalog.build_log(&build).await?.into_iter().skip(offset).collect(),
        };
        Ok((build, lines))
    }

    /// The same, again and again as there is news, until the build no longer runs.
    pub fn follow_build(
        self: &Arc<Self>,
        caller: Caller,
        id: String,
        offset: usize,
    ) -> BoxStream<'static, Result<(Build, Vec<LogLine>)>> {
        let batches = stream::try_unfold(Some((self.clone(), caller, id, offset)), |state| async move {
            let Some((engine, caller, id, offset)) = state else { return Ok(None) };
            if let Some(running) = engine.builds.find(&id).filter(|running| running.build.team == caller.team)
            {
                running.ended.run_until_cancelled(running.log.grown_past(offset)).await;
            }
            let (build, lines) = engine.build_log(&caller, &id, offset).await?;
            let next =
                (build.state == BuildState::Building).then(|| (engine, caller, id, offset + lines.len()));
            Ok(Some(((build, lines), next)))
        });
        batches.boxed()
    }
}
