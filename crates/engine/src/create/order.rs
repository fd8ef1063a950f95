//! From a request to all that the new sandbox is to have, with what it inherits.

use std::sync::Arc;
use std::time::Duration;

use hibernal_net::Rules;
use hibernal_protocol::Env;
use hibernal_runtime::Mode;

use super::{ENTRYPOINT, NewSandbox};
use crate::boot::Shape;
use crate::model::{self, Isolation, RequestKey, SandboxId};
use crate::snapshots::Seed;
use crate::teams::Reservation;
use crate::{Caller, Engine, Result, Sandbox, admission, docker, isolation};

/// For a worker that is given none.
const WORKER_LIFETIME: Duration = Duration::from_hours(1);

/// A request whose names have been looked up.
#[derive(Debug, Clone)]
pub(crate) struct Order {
    pub(crate) caller: Caller,
    pub(crate) seed: Seed,
    pub(crate) new: NewSandbox,
    pub(crate) rules: Rules,
    pub(crate) isolation: Isolation,
    pub(crate) request: Option<RequestKey>,
    /// The sandbox of which this is a fork, and whose keys it gets as used.
    pub(crate) heir_of: Option<SandboxId>,
    /// With the count of its resets so far.
    pub(crate) parent: Option<(Sandbox, u32)>,
    pub(crate) reservation: Option<Arc<Reservation>>,
    /// They keep its volumes on this node.
    pub(crate) _volumes: Vec<Arc<()>>,
}

impl Order {
    pub(crate) fn shape(&self) -> Shape {
        Shape {
            template: self.seed.template,
            mode: if self.seed.docker { Mode::Docker } else { Mode::Plain },
            isolation: self.isolation,
        }
    }
}

impl Engine {
    /// With the count of its resets so far.
    pub(crate) async fn parent_called(
        self: &Arc<Self>,
        caller: &Caller,
        reference: &str,
    ) -> Result<(Sandbox, u32)> {
        let found = self.sandbox_on_any_node(caller, reference).await?.present()?;
        let resets = found.require_not_quarantined().map(|()| found.record().resets)?;
        Ok((found, resets))
    }

    /// Decides what the new sandbox inherits.
    pub(crate) async fn order(
        self: &Arc<Self>,
        caller: Caller,
        mut seed: Seed,
        mut new: NewSandbox,
    ) -> Result<Order> {
        let mut parent = None;
        if let Some(worker) = &new.worker {
            let (found, resets) = self.parent_called(&caller, &worker.parent).await?;
            seed.env.extend(found.given_env()?);
            new.lifetime = new.lifetime.or(Some(WORKER_LIFETIME));
            self.inherit_egress(&caller.team, &mut seed.egress, &found.record().egress, &mut new.egress);
            parent = Some((found, resets));
        }
        if !new.keeps_attachments {
            seed.mounts.clear();
            seed.services.remove(ENTRYPOINT);
        }
        if !new.keeps_attachments || !new.may_inherit() {
            new.egress.vault.get_or_insert_default();
        }
        if !new.may_inherit() {
            (seed.env, seed.memory) = (Env::new(), None);
            seed.egress.secrets.clear();
            new.egress.headers.get_or_insert_default();
            seed.mounts.retain(|mount| !matches!(mount.source, model::MountSource::Bucket(_)));
        }
        if new.docker && !seed.docker {
            (seed.docker, seed.memory) = (true, None);
        }
        if seed.docker {
            self.require_docker_allowed()?;
        }
        let of_parent = parent.as_ref().map(|(parent, _)| parent.record().isolation);
        let isolation = self.choose_isolation(new.isolation, seed.isolation, of_parent).await?;
        seed.move_to(isolation)?;
        docker::fit_services(&mut seed.services, seed.docker);
        self.add_mounts(&caller, &mut seed.mounts, std::mem::take(&mut new.mounts)).await?;
        isolation::check_features(isolation, seed.docker, &seed.mounts)?;
        if seed.docker {
            docker::check_mounts(&seed.mounts)?;
        }
        let mut _volumes = Vec::new();
        for mount in seed.mounts.iter().filter(|_| self.cluster.is_some()) {
            if let model::MountSource::Volume { id, .. } = &mount.source {
                _volumes.push(self.volume_users.add(id));
                self.fetch_volume(id).await?;
            }
        }
        let held = self.take_placeholders(&caller.team, &mut new.env);
        // What is asked for now wins over what is inherited under the same name.
        seed.egress.secrets.retain(|variable, _| !new.env.contains_key(variable));
        seed.egress.secrets.extend(held.clone());
        new.egress.secrets.iter_mut().for_each(|secrets| secrets.extend(held.clone()));
        seed.egress = self.admit_egress(&caller.team, seed.egress, std::mem::take(&mut new.egress)).await?;
        let rules = self.rules_of(&caller.team, &seed.egress)?;
        new.env = std::mem::take(&mut seed.env).into_iter().chain(new.env).collect();
        admission::check_exec(&[], &new.env)?;
        new.saving.leave_out.append(&mut seed.leave_out);
        isolation::check_saving(isolation, &new.saving)?;
        Ok(Order {
            caller,
            seed,
            new,
            rules,
            isolation,
            request: None,
            heir_of: None,
            parent,
            reservation: None,
            _volumes,
        })
    }
}
