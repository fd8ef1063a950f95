//! A new sandbox from a tar.

use std::path::PathBuf;
use std::sync::Arc;

use hibernal_disk::Kind;
use hibernal_runtime::container::tree::{Otherwise, Unpacked};
use tokio::io::AsyncRead;

use crate::admission::check_plain_path;
use crate::isolation::require_plain_files;
use crate::{Caller, Engine, ErrorKind, NewSandbox, Result, Sandbox};

/// What is shown as the template of a sandbox whose whole root was imported.
const IMPORTED: &str = "imported";

/// Where the files of a tar go, unless it is an export of a whole root.
#[derive(Debug)]
pub enum Placement {
    /// Over the template, with the paths and owners that they have.
    Over,
    /// Into a directory of the template, whose owner they get.
    Into(PathBuf),
    /// They are the root directory, and no template is used.
    Root,
}

impl Engine {
    pub async fn import(
        self: &Arc<Self>,
        caller: &Caller,
        new: NewSandbox,
        placement: Placement,
        archive: impl AsyncRead + Unpin + Send + 'static,
    ) -> Result<Sandbox> {
        let (engine, caller, new) = (self.clone(), caller.clone(), self.admit(caller, new)?);
        let (is_root, directory) = match placement {
            Placement::Into(path) => {
                (false, check_plain_path(&path).map(|()| path.parent().map(|_| path.clone()))?)
            }
            other => (matches!(other, Placement::Root), None),
        };
        self.require_open()?;
        self.require_room().await?;
        self.expect_room(&caller, self.grant(new.resources, self.default_resources()).await?).await?;
        self.finish(async move {
            let _in_use = engine.template_use.read().await;
            let (root, mut layer) = (engine.reserve().await?, None);
            let other = match engine.seed(&caller, &new.template).await {
                _ if is_root => Otherwise::TakeAsRoot,
                Err(error) if error.kind == ErrorKind::NotFound => Otherwise::Refuse(error.message),
                seed => {
                    let seed = crate::snapshots::Seed { memory: None, ..seed? };
                    let resources = engine.grant(new.resources, seed.resources).await?;
                    engine.fetch_seed(&seed).await?;
                    let disk = engine.copy(seed.disk, Kind::Disk).await?;
                    let (id, layers) = (disk.id.0, engine.layers(disk.id, seed.template));
                    engine.with_pool(move |pool| pool.set_quota(id, resources.disk.0)).await?;
                    layer = Some((disk, seed, resources));
                    Otherwise::LayOver(layers, directory)
                }
            };
            match (engine.unpack(root.id, archive, other).await?, layer) {
                (Unpacked::Files, Some((disk, seed, resources))) => {
                    let order = engine.order(caller, seed, new).await?;
                    require_plain_files(order.isolation, "have an archive laid over its files")?;
                    engine
                        .claim(
                            engine
                                .start_on(disk, order.shape(), order.rules.clone(), resources, None)
                                .await?,
                            order,
                            resources,
                        )
                        .await
                }
                _ => {
                    let size = engine.seal(&root).await?;
                    let template = engine
                        .add_template(root, size, &caller.team, IMPORTED, Default::default(), None)
                        .await?;
                    engine.janitor.look_for_unused_templates();
                    let (seed, resources) = (engine.seed_of_template(template), engine.default_resources());
                    let (resources, order) = (
                        engine.grant(new.resources, resources).await?,
                        engine.order(caller, seed, new).await?,
                    );
                    order.seed.check_fits(order.isolation, resources)?;
                    engine.claim(engine.prepare(order.shape(), resources).await?, order, resources).await
                }
            }
        })
        .await
    }
}
