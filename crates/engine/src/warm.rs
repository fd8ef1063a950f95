//! A template's services, started once and then dumped, so that each of its sandboxes begins with them up.
//!
//! The result is only a cache. Where it is missing or does not fit, a sandbox boots and waits for its services.
//! Like the template's build, the services start under the operator's egress rules alone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use hibernal_disk::Kind;
use hibernal_protocol::{Request, Until};
use hibernal_runtime::Mode;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::boot::{Booted, Plan, Shape, Unclaimed};
use crate::cache::Key;
use crate::create::Order;
use crate::isolation::is_sized_at_boot;
use crate::model::{Isolation, MemoryImage, Resources, Service, Size, SubvolumeId, Template};
use crate::sandbox::{READY_AFTER_BOOT, attachment, await_ready};
use crate::subvolumes::Scratch;
use crate::{Engine, Error, Output, Result, admission, docker};

/// After a failure, so that not every create waits for the same one.
const RETRY: Duration = Duration::from_hours(1);

/// When each template last failed to start.
pub(crate) type FailedStarts =
    parking_lot::Mutex<std::collections::HashMap<(SubvolumeId, Isolation), Instant>>;

/// Is given what the services print.
pub(crate) type Listener<'a> = &'a (dyn Fn(&[u8]) + Sync);

impl Engine {
    /// Those of the disk, whose note has the image, and of the image itself.
    fn warm_keys(&self, template: &Template, isolation: Isolation) -> [Key; 2] {
        let size =
            Some(self.seed_of_template(template.clone()).resources).filter(|_| is_sized_at_boot(isolation));
        let revision = self.runtimes.of(isolation).revision();
        ["warm disk", "warm image"]
            .map(|part| Key::new(&template.team, json!([part, template.id, revision, size])))
    }

    /// `None` if the sandbox has to be booted. The caller holds `template_use`.
    pub(crate) async fn start_warm(
        self: &Arc<Self>,
        order: &Order,
        resources: Resources,
    ) -> Result<Option<Unclaimed>> {
        let shape = order.shape();
        let is_unfit = shape.mode == Mode::Docker
            || (is_sized_at_boot(shape.isolation) && resources != order.seed.resources);
        if order.seed.services.is_empty() || is_unfit || self.require_dumps(shape.isolation).await.is_err() {
            return Ok(None);
        }
        let Some(template) = self.catalog.template_by_id(shape.template).await? else { return Ok(None) };
        let Some((disk, Some(image))) = self.warm_unless_failed(&template, shape.isolation).await else {
            return Ok(None);
        };
        if admission::check_image_fits(shape.isolation, &image, resources).is_err() {
            return Ok(None);
        }
        let memory = (self.open_image(&image).await, &template.team, &[][..]);
        let mut started = self
            .start_on(self.copy(disk, Kind::Disk).await?, shape, order.rules.clone(), resources, Some(memory))
            .await?;
        // Nothing of the caller's is lost.
        if started.loss.take().is_some() && resources.memory >= order.seed.resources.memory {
            self.also_cache(&self.warm_keys(&template, shape.isolation)[0], disk, json!(null).to_string())
                .await?;
        }
        Ok(Some(started))
    }

    async fn warm_unless_failed(
        self: &Arc<Self>,
        template: &Template,
        isolation: Isolation,
    ) -> Option<(SubvolumeId, Option<MemoryImage>)> {
        let key = (template.id, isolation);
        let _alone = self.cache_locks.lock(format!("{key:?}")).await;
        self.failed_starts.lock().retain(|_, at| at.elapsed() < RETRY);
        if self.failed_starts.lock().contains_key(&key) {
            return None;
        }
        let failed = |error: &Error| {
            tracing::warn!("cannot start template {} ahead: {error}", template.name);
            self.failed_starts.lock().insert(key, Instant::now());
        };
        self.warm(template, isolation, READY_AFTER_BOOT, &self.stopping, &|_| ())
            .await
            .inspect_err(failed)
            .ok()
    }

    /// Fails if a service does, or is not ready in time. There is no image where the services cannot be dumped.
    pub(crate) async fn warm(
        self: &Arc<Self>,
        template: &Template,
        isolation: Isolation,
        patience: Duration,
        cancelled: &CancellationToken,
        listener: Listener<'_>,
    ) -> Result<(SubvolumeId, Option<MemoryImage>)> {
        self.require_isolation(isolation).await?;
        let [disk_key, image_key] = self.warm_keys(template, isolation);
        let _alone = self.cache_locks.lock(disk_key.text.clone()).await;
        if let Some((disk, note)) = self.cached(&disk_key).await? {
            let image: Option<MemoryImage> = serde_json::from_str(&note).unwrap_or_default();
            if image.is_none() || self.cached(&image_key).await?.is_some() {
                return Ok((disk, image));
            }
        }
        let shape = Shape { template: template.id, mode: self.mode(template.defaults.docker), isolation };
        let Unclaimed { plan, booted, .. } =
            self.prepare(shape, self.seed_of_template(template.clone()).resources).await?;
        let started =
            cancelled.run_until_cancelled(start_services(self, &booted, template, patience, listener)).await;
        let dumped = match started
            .unwrap_or_else(|| Err(Error::new(crate::ErrorKind::Unavailable, "it was given up")))
        {
            Ok(()) if shape.mode == Mode::Plain => Ok(self.dump_warm(&booted, &plan).await),
            started => started.map(|()| Err(docker::cannot_hibernate())),
        };
        booted.guest.disconnect();
        booted.instance.stop().await?;
        let (disk, mut image) = (self.own(plan.disk), None);
        match dumped? {
            Ok((scratch, dumped)) => {
                image = self.cache(&image_key, scratch, String::new()).await.map(|_| Some(dumped))?
            }
            Err(error) => {
                listener(format!("each sandbox will start its services itself, since {error}\n").as_bytes())
            }
        }
        Ok((self.cache(&disk_key, disk, json!(image).to_string()).await?, image))
    }

    async fn dump_warm(
        self: &Arc<Self>,
        Booted { instance, guest, .. }: &Booted,
        plan: &Plan,
    ) -> Result<(Scratch, MemoryImage)> {
        self.require_dumps(plan.shape.isolation).await?;
        instance.freeze().await?;
        guest.disconnect();
        let scratch = self.reserve().await?;
        let id = scratch.id;
        instance.dump(&self.begin_image(id, plan.shape.isolation, plan.resources).await?, &[]).await?;
        let sealed = self.with_pool(move |pool| pool.seal_image(id.0)).await?;
        let (size, fingerprint) = (Size(sealed.bytes), sealed.fingerprint);
        Ok((
            scratch,
            MemoryImage { id, size, fingerprint, opened: false, has_operations: false, is_copy: true },
        ))
    }

    /// Also its image for VMs. The caller holds `template_use` for writing.
    pub(crate) async fn forget_warm_starts(&self, template: &Template) -> Result<()> {
        let mut ids = Vec::new();
        let keys = Isolation::ALL.map(|isolation| self.warm_keys(template, isolation));
        for key in keys.into_iter().flatten().chain([crate::disk_image::key(template)]) {
            ids.extend(self.cached(&key).await?.map(|(id, _)| id));
        }
        self.evict(ids).await
    }
}

/// Returns once all are ready.
async fn start_services(
    engine: &Engine,
    booted: &Booted,
    template: &Template,
    patience: Duration,
    listener: Listener<'_>,
) -> Result<()> {
    let (mut services, profile, guest) =
        (template.defaults.services.clone(), &template.defaults.profile, &booted.guest);
    docker::fit_services(&mut services, template.defaults.docker);
    let mut order: Vec<(&String, &Service)> = services.iter().collect();
    order.sort_by_key(|(name, _)| template.defaults.services.contains_key(*name));
    for (name, service) in order {
        let spec = engine.service_spec(&template.team, (name, service), profile, profile.env.clone());
        let mut output =
            attachment(guest.begin(&Request::Start { spec: spec.clone(), until: Until::Exit }).await?)
                .await?
                .output;
        let failure = async {
            while let Some(next) = output.try_next().await? {
                match next {
                    Output::Data { data, .. } => listener(&data),
                    Output::Exited(exit) if exit.status.shell_code() != 0 => {
                        return Err(Error::invalid(format!(
                            "the {name} command exited with code {}",
                            exit.status.shell_code()
                        )));
                    }
                    _ => {}
                }
            }
            std::future::pending().await
        };
        tokio::select! {
            failed = failure => return failed,
            ready = await_ready(guest, spec, service, patience) => ready?,
        }
    }
    Ok(())
}
