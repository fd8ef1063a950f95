//! Templates, the read-only root filesystems that sandboxes start from, and the names and tags by which they are found.

use std::sync::Arc;

use hibernal_catalog::{Change, TemplateChange};
use hibernal_disk::Kind;
use hibernal_protocol::Env;
use jiff::Timestamp;

use crate::admission::{check_name, require};
use crate::model::{BuildId, DEFAULT_TAG, Defaults, Size, Tag, TeamId, Template};
use crate::subvolumes::Scratch;
use crate::{Caller, Engine, Error, ErrorKind, Result, Usage, store};

const MAX_TAG: usize = 128;
const MAX_TAGS_AT_ONCE: usize = 100;

/// Splits `name[:tag]`.
pub(crate) fn split(reference: &str) -> (&str, Option<&str>) {
    reference.split_once(':').map_or((reference, None), |(name, tag)| (name, Some(tag)))
}

fn check_tags(tags: &[String]) -> Result<()> {
    require((1..=MAX_TAGS_AT_ONCE).contains(&tags.len()), || {
        format!("name from 1 to {MAX_TAGS_AT_ONCE} tags")
    })?;
    tags.iter().try_for_each(|tag| {
        let is_plain = tag.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter));
        require(is_plain && (1..=MAX_TAG).contains(&tag.len()), || {
            format!("the tag {tag:?} must have from 1 to {MAX_TAG} letters, digits and \"._-\"")
        })
    })
}

fn missing(reference: &str) -> Error {
    let advice = match crate::is_built_in(reference) {
        true => format!("build it with \"hibernal template build {reference}\""),
        false => "\"hibernal template ls\" lists those that exist".into(),
    };
    Error::new(ErrorKind::NotFound, format!("template {reference:?} was not found; {advice}"))
}

impl Engine {
    /// Of one name, or of all, in order.
    pub async fn tags(&self, caller: &Caller, name: Option<&str>) -> Result<Vec<(Tag, Template)>> {
        let mut all = Vec::new();
        for tag in self.catalog.tags(&caller.team, name).await? {
            all.extend(self.catalog.template_by_id(tag.template).await?.map(|template| (tag, template)));
        }
        Ok(all)
    }

    /// By `name[:tag]`.
    pub async fn template(&self, caller: &Caller, reference: &str) -> Result<Template> {
        let (name, tag) = split(reference);
        let found = self.catalog.template(&caller.team, name, tag.unwrap_or(DEFAULT_TAG)).await?;
        Ok(Template { name: name.into(), ..found.ok_or_else(|| missing(reference))? })
    }

    /// Returns the name in `reference`, and its tag with the others, if a new template may have them.
    pub(crate) async fn admit_name(
        &self,
        team: &TeamId,
        reference: &str,
        mut tags: Vec<String>,
    ) -> Result<(String, Vec<String>)> {
        let (name, tag) = split(reference);
        tags.extend(tag.or(tags.is_empty().then_some(DEFAULT_TAG)).map(String::from));
        tags.sort();
        tags.dedup();
        check_name(name).and(check_tags(&tags))?;
        match self.catalog.snapshot(team, name).await? {
            Some(_) => {
                Err(Error::new(ErrorKind::AlreadyExists, format!("a snapshot is called {name:?} already")))
            }
            None => Ok((name.into(), tags)),
        }
    }

    /// It has no tag yet, and so lasts only while the caller holds `template_use`.
    pub(crate) async fn add_template(
        &self,
        sealed: Scratch,
        size: Size,
        team: &TeamId,
        name: &str,
        defaults: Defaults,
        recipe: Option<String>,
    ) -> Result<Template> {
        let _within_quota = self.admit_more(team, Usage::of_disk(size)).await?;
        let (id, created_at) = (sealed.id, Timestamp::now());
        let template =
            Template { id, team: team.clone(), name: name.into(), size, defaults, recipe, created_at };
        let changes = vec![
            Change::AddTemplate(template.clone().into()),
            Change::Templates(TemplateChange::AddCopy(self.node.clone(), id)),
            Change::UnmarkDisposable(self.node.clone(), id),
        ];
        self.catalog.commit(changes).await?;
        sealed.keep();
        Ok(template)
    }

    /// Sandboxes of the templates that had these tags keep those.
    pub(crate) async fn put_tags(
        self: &Arc<Self>,
        template: &Template,
        name: &str,
        tags: &[String],
        build: &BuildId,
    ) -> Result<Vec<Tag>> {
        // From its first tag on, any node may be asked for it.
        if self.cluster.is_some() && self.stored(template.id).await?.is_none() {
            self.save_now(store::of_team(&template.team), store::Care::Usual).await?;
        }
        let tag = |tag: &String| Tag {
            team: template.team.clone(),
            name: name.into(),
            tag: tag.clone(),
            template: template.id,
            build: build.clone(),
            created_at: Timestamp::now(),
        };
        let tags: Vec<_> = tags.iter().map(tag).collect();
        self.change_tags(&template.team, tags.iter().cloned().map(TemplateChange::Tag)).await?;
        self.prime_spares().await.map(|()| tags)
    }

    async fn change_tags(&self, team: &TeamId, changes: impl Iterator<Item = TemplateChange>) -> Result<()> {
        self.commit_about([store::of_team(team)], changes.map(Change::Templates).collect()).await?;
        self.janitor.look_for_unused_templates();
        Ok(())
    }

    /// For another team. The caller holds `template_use`.
    pub(crate) async fn copy_template(
        &self,
        caller: &Caller,
        reference: &str,
    ) -> Result<(Scratch, Template)> {
        let template = self.template(caller, reference).await?;
        let has_variables =
            |sealed: &String| self.keys.unseal(&caller.team, sealed).is_ok_and(|env: Env| !env.is_empty());
        require(
            !template.defaults.services.values().filter_map(|it| it.sealed_env.as_ref()).any(has_variables),
            || {
                format!(
                    "the start command of template {reference:?} has variables, which are not another team's to have"
                )
            },
        )?;
        self.fetch_seed(&self.seed_of_template(template.clone())).await?;
        Ok((self.copy(template.id, Kind::Template).await?, template))
    }

    pub(crate) async fn give_template(
        self: &Arc<Self>,
        team: &TeamId,
        (copy, mut like): (Scratch, Template),
    ) -> Result<()> {
        like.defaults.services.values_mut().for_each(|service| service.sealed_env = None);
        let template = self.add_template(copy, like.size, team, &like.name, like.defaults, None).await?;
        self.put_tags(&template, &like.name, &[DEFAULT_TAG.into()], &BuildId::random()).await.map(drop)
    }

    pub(crate) async fn untag_all(&self, team: &TeamId) -> Result<()> {
        self.change_tags(team, self.catalog.tags(team, None).await?.into_iter().map(TemplateChange::Untag))
            .await
    }

    /// Gives further tags of the same name to what `name[:tag]` stands for.
    pub async fn tag_template(
        self: &Arc<Self>,
        caller: &Caller,
        reference: &str,
        tags: &[String],
    ) -> Result<Vec<Tag>> {
        check_tags(tags)?;
        let ((name, tag), _in_use) = (split(reference), self.template_use.read().await);
        let found = self
            .tags(caller, Some(name))
            .await?
            .into_iter()
            .find(|(it, _)| it.tag == tag.unwrap_or(DEFAULT_TAG));
        let (known, template) = found.ok_or_else(|| missing(reference))?;
        self.put_tags(&template, name, tags, &known.build).await
    }

    pub async fn untag_template(&self, caller: &Caller, name: &str, tags: &[String]) -> Result<()> {
        check_tags(tags)?;
        let mut found = self.catalog.tags(&caller.team, Some(name)).await?;
        found.retain(|it| tags.contains(&it.tag));
        if found.is_empty() {
            return Err(missing(&format!("{name}:{}", tags[0])));
        }
        self.change_tags(&caller.team, found.into_iter().map(TemplateChange::Untag)).await
    }

    /// One tag, or without one the name with all its tags and builds. The files go with the last sandbox that uses them.
    pub async fn remove_template(&self, caller: &Caller, reference: &str) -> Result<()> {
        let (team, name) = match split(reference) {
            (name, Some(tag)) => return self.untag_template(caller, name, &[tag.into()]).await,
            (name, None) => (&caller.team, name),
        };
        self.require_builder(team)?;
        let tags = self.catalog.tags(team, Some(name)).await?;
        if tags.is_empty() && self.catalog.builds(team, Some(name)).await?.is_empty() {
            return Err(missing(name));
        }
        self.builds.cancel_all(team, name);
        let builds = TemplateChange::ForgetBuilds { team: team.clone(), name: name.into() };
        self.change_tags(team, tags.into_iter().map(TemplateChange::Untag).chain([builds])).await
    }

    /// False if it has to be tried again. Waiting for its turn would hold up every create behind a download.
    pub(crate) async fn collect_templates(&self) -> Result<bool> {
        if self.catalog.unused_templates(&self.node).await?.is_empty() {
            return Ok(true);
        }
        let Ok(_alone) = self.template_use.try_write() else { return Ok(false) };
        for template in self.catalog.unused_templates(&self.node).await? {
            let id = template.id;
            self.discard_spares(|shape| shape.template == id).await;
            self.forget_warm_starts(&template).await?;
            let changes = vec![
                Change::Templates(TemplateChange::DropCopy(self.node.clone(), id)),
                Change::MarkDisposable(self.node.clone(), id),
            ];
            self.commit_about([store::of_team(&template.team)], changes).await?;
            self.janitor.dispose(id);
        }
        // Another node may still have one, and then this one must not take its old copy for whole.
        if self.cluster.is_some() { self.delete_disposed().await.map(|()| true) } else { Ok(true) }
    }
}
