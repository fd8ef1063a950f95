//! A sandbox's files as a tar that any tool reads.

use std::collections::BTreeSet;
use std::io::BufWriter;
use std::path::PathBuf;

use futures_util::{StreamExt, TryStreamExt, stream};
use hibernal_disk::Tree;
use hibernal_runtime::container::tree::export::{CHECKSUMS, DIRECTORY, FORMAT, MANIFEST};
use jiff::Timestamp;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::{Download, Point, Sandbox};
use crate::admission::{check_plain_path, require};
use crate::store::OWNERS;
use crate::{Error, ErrorKind, Result};

const MAX_PATHS: usize = 256;
const BUFFER: usize = 256 << 10;

impl Sandbox {
    /// With no paths, the whole root. It holds no variable or token, and nothing that is left out of saves.
    pub async fn export(&self, point: Point, mut paths: BTreeSet<PathBuf>) -> Result<Download> {
        require(paths.len() <= MAX_PATHS, || format!("an export has at most {MAX_PATHS} paths"))?;
        paths.iter().try_for_each(|path| check_plain_path(path))?;
        if paths.first().is_none_or(|first| first.parent().is_none()) {
            paths = ["/".into()].into();
        }
        let (engine, record) = (&self.engine, self.present_record()?);
        crate::isolation::require_plain_files(record.isolation, "be exported")?;
        let in_use = engine.template_use.read().await;
        let mut seed = self.files_at(point).await?;
        let mut leave_out = &record.saving.leave_out | &std::mem::take(&mut seed.leave_out);
        // An overlay hides the whiteouts in Docker's layers, which would come back changed.
        leave_out.extend(record.docker.then(|| crate::docker::DATA.into()));
        let manifest = serde_json::json!({
            "format": FORMAT,
            "made_by": concat!("Hibernal ", env!("CARGO_PKG_VERSION")),
            "made_at": Timestamp::now(),
            "sandbox": { "id": record.id, "name": record.name, "created_at": record.created_at },
            "template": seed.template_name,
            "from": seed.origin.as_deref().unwrap_or("now"),
            "paths": paths,
            "left_out": leave_out,
            "checksums": CHECKSUMS,
        });
        leave_out.insert(DIRECTORY.into());
        let tree = Tree { id: seed.disk.0, template: seed.template.0 };
        let export =
            engine.with_pool(move |pool| pool.begin_export(tree, &paths)).await?.map_err(|path| {
                Error::new(
                    ErrorKind::NotFound,
                    format!("{path:?} is not in the sandbox, or is reached through a symbolic link"),
                )
            })?;
        drop(in_use);

        let (from, to) = tokio::io::duplex(BUFFER);
        let to = BufWriter::with_capacity(BUFFER, SyncIoBridge::new(to));
        let writing = engine.tasks.spawn_blocking(move || {
            let _kept = seed;
            export.write(OWNERS, &leave_out, (MANIFEST, format!("{manifest:#}\n").as_bytes()), CHECKSUMS, to)
        });
        let outcome = stream::once(async {
            Ok(writing.await.map_err(anyhow::Error::from)?.map(|()| Default::default())?)
        });
        let data = ReaderStream::with_capacity(from, BUFFER)
            .map_err(|error| Error::from(anyhow::Error::from(error)));
        Ok(data.chain(outcome).boxed())
    }
}
