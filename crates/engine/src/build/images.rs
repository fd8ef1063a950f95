//! From images and tars to root directories.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use hibernal_disk::Kind;
use hibernal_image::{Config, Image, Layer, Repository};
use hibernal_runtime::container::tree::{Edit, Input, Otherwise, Unpacked};
use serde_json::json;
use tokio::io::AsyncRead;
use tokio_util::io::StreamReader;

use super::job::Job;
use super::trees::common_files;
use crate::cache::Key;
use crate::model::{BuildId, Defaults, Profile, Size, SubvolumeId, Tag, TeamId, Template};
use crate::store::OWNERS;
use crate::subvolumes::Scratch;
use crate::{Caller, Engine, Error, Result, admission};

const REPORT_EVERY: Duration = Duration::from_secs(2);

fn profile(Config { env, user, workdir }: Config) -> Result<Profile> {
    admission::check_exec(&[], &env)?;
    let workdir = workdir.map(|workdir| Path::new("/").join(workdir).to_string_lossy().into());
    Ok(Profile { env, user: user.or(Some("root".into())), workdir })
}

fn edit_of(layer: &Layer) -> Edit {
    Edit::Layer { digest: layer.digest.clone(), diff_id: layer.diff_id.clone() }
}

impl Engine {
    /// Makes a template from a tar: of a root directory, of an OCI layout, or from `docker save`.
    pub async fn import_template(
        self: &Arc<Self>,
        caller: &Caller,
        reference: &str,
        archive: impl AsyncRead + Send + 'static,
    ) -> Result<(Tag, Template)> {
        let (name, tags) = self.admit_name(&caller.team, reference, Vec::new()).await?;
        self.require_open()?;
        self.require_room().await?;
        let (engine, team) = (self.clone(), caller.team.clone());
        self.finish(async move {
            let _in_use = engine.template_use.read().await;
            let template = engine.template_of_tar(&team, &name, archive).await?;
            Ok((engine.put_tags(&template, &name, &tags, &BuildId::random()).await?.remove(0), template))
        })
        .await
    }

    /// It has no tag yet.
    pub(super) async fn template_of_tar(
        &self,
        team: &TeamId,
        name: &str,
        archive: impl AsyncRead + Send,
    ) -> Result<Template> {
        let (mut tree, mut defaults) = (self.reserve().await?, Defaults::default());
        if self.unpack(tree.id, archive, Otherwise::TakeAsTemplate).await? == Unpacked::Image {
            let (files, root) = (tree.id, self.begin_tree(None).await?);
            let applied = self.apply_archive(files, root.id).await;
            self.with_pool(move |pool| pool.abandon_template(files.0)).await?;
            (tree, defaults.profile) = (root, applied?);
        }
        let size = self.seal(&tree).await?;
        self.add_template(tree, size, team, name, defaults, None).await
    }

    async fn apply_archive(&self, files: SubvolumeId, tree: SubvolumeId) -> Result<Profile> {
        let contents = self.pool.contents(Kind::Template, files.0, OWNERS).map_err(anyhow::Error::from)?;
        let open = |path: &str| contents.read(path.as_ref());
        let Image { config, layers } = hibernal_image::read_archive(&open).await.map_err(Error::unfit)?;
        for (layer, number) in layers.iter().zip(1..) {
            let place = || format!("layer {number} of the image");
            let file =
                open(&layer.path).map_err(|error| Error::invalid(error.to_string()).context(place()))?;
            self.edit(tree, &edit_of(layer), Input::File(file))
                .await
                .map_err(|error| error.context(place()))?;
        }
        self.prepare_tree(tree, profile(config)?).await
    }

    async fn prepare_tree(&self, tree: SubvolumeId, profile: Profile) -> Result<Profile> {
        self.edit(tree, &Edit::Prepare(common_files()), Input::None).await?;
        if let Some(workdir) = &profile.workdir {
            self.edit(tree, &Edit::MakeDirectories(workdir.into(), Some("root".into())), Input::None).await?;
        }
        Ok(profile)
    }
}

impl Job<'_> {
    /// A name goes on standing for what it first did, unless the recipe asks to pull.
    pub(super) async fn pull(&self, reference: &str) -> Result<(SubvolumeId, Profile)> {
        let name = self.key(json!(["image", reference]));
        if !self.recipe.pull
            && !self.recipe.no_cache
            && let Some((tree, note)) = self.engine.cached(&name).await?
        {
            return Ok((tree, serde_json::from_str(&note).map_err(anyhow::Error::from)?));
        }
        let repository = Repository::new(&self.web, reference, &self.recipe.logins).map_err(Error::unfit)?;
        let Image { config, layers } =
            self.unless_cancelled(async { repository.image().await.map_err(Error::unfit) }).await?;
        let mut below = None;
        for (layer, number) in layers.iter().zip(1..) {
            let place = format!("layer {number} of {}", layers.len());
            let applied = self.layer(&repository, layer, below, &place).await;
            below = Some(applied.map_err(|error| error.context(place))?);
        }
        let profile = profile(config)?;
        let tree = self.prepared(below, &profile).await?;
        self.engine.also_cache(&name, tree, json!(profile).to_string()).await?;
        Ok((tree, profile))
    }

    /// With what every sandbox needs.
    pub(super) async fn prepared(
        &self,
        below: Option<SubvolumeId>,
        profile: &Profile,
    ) -> Result<SubvolumeId> {
        let key = self.key(json!(["prepared", below, profile.workdir, common_files()]));
        self.once(&key, async {
            let tree = self.engine.begin_tree(below).await?;
            self.engine.prepare_tree(tree.id, profile.clone()).await.map(|_| tree)
        })
        .await
    }

    async fn layer(
        &self,
        repository: &Repository,
        layer: &Layer,
        below: Option<SubvolumeId>,
        place: &str,
    ) -> Result<SubvolumeId> {
        let (size, mut is_cached) = (Size(layer.size.unwrap_or_default()), true);
        let download = async {
            is_cached = false;
            let (mut done, mut reported) = (0, Instant::now());
            let data =
                self.unless_cancelled(async { repository.layer(layer).await.map_err(Error::unfit) }).await?;
            let data = data.inspect_ok(move |part| {
                done += part.len() as u64;
                if reported.elapsed() > REPORT_EVERY {
                    reported = Instant::now();
                    self.log.say(format!("{place}: {} of {size}", Size(done)));
                }
            });
            let tree = self.engine.begin_tree(below).await?;
            let input = Input::Stream(Box::pin(StreamReader::new(data)));
            self.unless_cancelled(self.engine.edit(tree.id, &edit_of(layer), input)).await.map(|_| tree)
        };
        let tree = self.once(&self.key(json!(["layer", below, layer.diff_id])), download).await?;
        self.log.say(format!("{place}: {}", if is_cached { "cached".into() } else { size.to_string() }));
        Ok(tree)
    }

    /// For what never changes, and so is taken from the cache whatever the recipe says.
    async fn once(&self, key: &Key, make: impl Future<Output = Result<Scratch>>) -> Result<SubvolumeId> {
        let _alone =
            self.unless_cancelled(async { Ok(self.engine.cache_locks.lock(key.text.clone()).await) }).await?;
        match self.engine.cached(key).await? {
            Some((tree, _)) => Ok(tree),
            None => self.engine.keep_tree(key, make.await?).await,
        }
    }
}
