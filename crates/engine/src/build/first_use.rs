//! Templates that are made when they are first asked for: the built-in ones, and those that stand for images.

use std::sync::Arc;
use std::time::Duration;

use hibernal_image::{Login, Recipe};

use super::built_in::INTERPRETER_TEMPLATE;
use super::{Running, Work, is_built_in};
use crate::model::{BuildState, Template};
use crate::{Caller, Engine, Error, ErrorKind, Result, WantedResources};

/// Below the minute after which E2B's SDKs give a request up. They repeat one that is answered "not yet".
const PATIENCE: Duration = Duration::from_secs(45);

/// OpenSandbox's image needs that project's own agent, so the built-in interpreter stands in for it.
pub fn is_interpreter_image(image: &str) -> bool {
    let repository = image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(image, |it| it.0);
    format!("/{repository}").ends_with("/opensandbox/code-interpreter")
}

/// The end of the reference, and a hash of all of it.
fn name_for(image: &str) -> String {
    let last = image.rsplit('/').next().unwrap_or(image);
    let plain = last.replace(|letter: char| !letter.is_ascii_alphanumeric() && letter != '.', "-");
    format!("image-{plain:.40}-{:.12}", blake3::hash(image.as_bytes()).to_hex())
}

impl Engine {
    pub(crate) async fn build_for_first_use(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
    ) -> Result<Template> {
        let message = format!(
            "template {name:?} is being built for its first use, which takes a few minutes; try again"
        );
        let built = tokio::time::timeout(PATIENCE, self.await_built_in(caller, name, None)).await;
        built.unwrap_or(Err(Error::new(ErrorKind::Building, message)))
    }

    /// The team's template that has the image's name, with `latest` for the default tag, if there is one.
    pub async fn template_called(&self, caller: &Caller, image: &str) -> Result<Option<String>> {
        let stand_in = is_interpreter_image(image).then_some(INTERPRETER_TEMPLATE);
        for name in [image].into_iter().chain(image.strip_suffix(":latest")).chain(stand_in) {
            match self.template(caller, name).await {
                Err(error) if error.kind == ErrorKind::NotFound && !is_built_in(name) => {}
                Err(error) if error.kind != ErrorKind::NotFound => return Err(error),
                _ => return Ok(Some(name.into())),
            }
        }
        Ok(None)
    }

    /// That template, or else one into which the image is pulled, once. If the caller hangs up, that goes on.
    pub async fn template_for_image(
        self: &Arc<Self>,
        caller: &Caller,
        image: &str,
        logins: Vec<Login>,
    ) -> Result<String> {
        if let Some(name) = self.template_called(caller, image).await? {
            if is_built_in(&name) {
                self.await_built_in(caller, &name, None).await?;
            }
            return Ok(name);
        }
        let pull = Work::Recipe(Recipe { logins, ..Recipe::of_image(image.into()) }.into());
        Ok(self.await_built(caller, &name_for(image), pull, None).await?.name)
    }

    pub(super) async fn await_built_in(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        asking: Option<&Running>,
    ) -> Result<Template> {
        self.await_built(caller, name, Work::BuiltIn { no_cache: false }, asking).await
    }

    /// Joins a build of that name if there is one, other than the one that is `asking`.
    async fn await_built(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        work: Work,
        asking: Option<&Running>,
    ) -> Result<Template> {
        let alone = self.cache_locks.lock(format!("{} {name}", caller.team)).await;
        let is_other =
            |running: &Arc<Running>| asking.is_none_or(|asking| asking.build.name != running.build.name);
        let running = match (
            self.builds.named(&caller.team, name).into_iter().find(is_other),
            self.template(caller, name).await,
        ) {
            (_, Ok(template)) => return Ok(template),
            (Some(running), _) => running,
            (None, _) => {
                self.saver.require_complete(format_args!("template {name:?}"))?;
                let build = self.request_build(caller, name, Vec::new(), WantedResources::default()).await?;
                self.launch(caller, build.id.as_str(), work).await?
            }
        };
        drop(alone);
        running.ended.cancelled().await;
        match self.build(caller, running.build.id.as_str()).await?.state {
            BuildState::Failed { message, .. } => Err(Error::new(
                ErrorKind::Conflict,
                format!("cannot build template {name:?} for its first use: {message}"),
            )),
            _ => self.template(caller, name).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_image_has_a_name_of_its_own_that_a_template_may_have() {
        let digest = format!("a.test:5000/b@sha256:{}", "0".repeat(64));
        let names = ["python:3.11", "other/python:3.11", "", "語", &digest].map(name_for);
        names.iter().for_each(|name| crate::admission::check_name(name).unwrap());
        assert!(names[0].starts_with("image-python-3.11-") && names[0] != names[1]);
        assert!(is_interpreter_image("a.test:5000/opensandbox/code-interpreter"));
        assert!(!is_interpreter_image("my-opensandbox/code-interpreter:v1"));
    }
}
