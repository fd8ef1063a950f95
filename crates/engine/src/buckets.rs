//! Bucket mounts. Each has an rclone and a cache of its own, which stay while the sandbox has processes, and then
//! until all that it wrote is uploaded.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hibernal_catalog::Change;
use hibernal_disk::{Kind, Pool};
use hibernal_net::{Link, Rules};
use hibernal_protocol::Env;
use hibernal_runtime::container::{BucketSpec, Buckets};
use hibernal_runtime::{Source, Wiring};

use crate::admission::require;
use crate::boot::Plan;
use crate::model::{self, Bucket, Event, EventKind, Mount, MountSource, Reason, SandboxId, State, TeamId};
use crate::{Engine, Error, ErrorKind, NewSource, Result, Sandbox};

/// As rclone calls them.
const KEYS: [&str; 3] = ["access_key_id", "secret_access_key", "session_token"];
const SWEEP: Duration = Duration::from_secs(1);
/// For a cache whose sandbox has no record, since it may be about to get one.
const UNCLAIMED_GRACE: Duration = Duration::from_mins(2);
const RETRY: Duration = Duration::from_mins(1);
/// How long the uploads of a sandbox that was purged may go on.
const LAST_UPLOADS: Duration = Duration::from_hours(24);
const FLUSH_PATIENCE: Duration = Duration::from_mins(5);
const FLUSH_POLL: Duration = Duration::from_millis(20);

/// Those of the rclones, by cache.
pub(crate) type Links = parking_lot::Mutex<HashMap<u64, Arc<Link>>>;

fn link_owner(cache: u64) -> String {
    format!("bucket-{cache:x}")
}

fn cache_of(sandbox: &SandboxId, path: &Path) -> u64 {
    let [a, b, c, d, e, f, ..] = *blake3::hash(format!("{sandbox} {path:?}").as_bytes()).as_bytes();
    u64::from_be_bytes([0, 0, a, b, c, d, e, f])
}

impl Engine {
    pub(crate) fn admit_bucket(&self, team: &TeamId, source: NewSource) -> Result<Bucket> {
        let NewSource::Bucket { url, endpoint, region, access_key_id, secret_access_key, session_token } =
            source
        else {
            return Err(Error::invalid("that is no bucket"));
        };
        let is_word = |text: &str| {
            !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
        };
        let location = url.strip_prefix("s3://").unwrap_or_default().trim_end_matches('/');
        let is_plain = location
            .split('/')
            .all(|part| !["", ".", ".."].contains(&part) && !part.contains(char::is_control));
        require(
            is_plain && location.len() <= 1024 && location.split('/').next().is_some_and(is_word),
            || format!("a bucket is named like s3://bucket/prefix, and not {url:?}"),
        )?;
        let is_url = |text: &str| {
            text.split_once("://").is_some_and(|(scheme, _)| ["http", "https"].contains(&scheme))
        };
        require(
            endpoint.as_deref().is_none_or(|it| is_url(it) && it.bytes().all(|byte| byte.is_ascii_graphic())),
            || "a bucket's endpoint is a URL such as https://s3.example.com".into(),
        )?;
        require(region.as_deref().is_none_or(is_word), || {
            "a bucket's region is a word such as us-east-1".into()
        })?;
        require(access_key_id.is_some() == secret_access_key.is_some(), || {
            "a bucket needs both of its keys, or neither".into()
        })?;
        let given = KEYS.into_iter().zip([access_key_id, secret_access_key, session_token]);
        let keys: Env = given.filter_map(|(name, value)| Some((name.into(), value?.trim().into()))).collect();
        crate::admission::check_exec(&[], &keys)?;
        Ok(Bucket { location: location.into(), endpoint, region, sealed_keys: self.keys.seal(team, &keys)? })
    }

    pub(crate) async fn open_bucket(
        &self,
        plan: &Plan,
        team: &TeamId,
        mount: &Mount,
        bucket: &Bucket,
    ) -> Result<Source> {
        let (id, owner, limit) =
            (cache_of(&plan.id, &mount.path), plan.id.to_string(), plan.resources.disk.0);
        let cache = self.with_pool(move |pool| pool.open_cache(id, &owner, limit)).await?;
        if let Some(running) = self.buckets.find(id, &cache) {
            return Ok(running);
        }
        let mut keys: Env = self
            .keys
            .unseal(team, &bucket.sealed_keys)
            .map_err(|_| Error::invalid("its keys need the old master key"))?;
        let provider = if bucket.endpoint.is_some() { "Other" } else { "AWS" };
        let options = [
            ("provider", Some(provider.into())),
            ("endpoint", bucket.endpoint.clone()),
            ("region", bucket.region.clone()),
        ];
        let options = options.into_iter().chain(KEYS.map(|name| (name, keys.remove(name))));
        // Unless the operator has listed its host, rclone reaches only what a sandbox could.
        let is_listed =
            bucket.endpoint.as_ref().is_some_and(|endpoint| self.settings.private_hosts.lists(endpoint));
        let spec = BucketSpec {
            location: bucket.location.clone(),
            options: options.filter_map(|(name, value)| Some((name, value?))).collect(),
            cache,
            read_only: mount.read_only,
            resolver: (!is_listed).then_some(hibernal_net::GATEWAY),
        };
        let wiring: Wiring = Box::new(|namespace| {
            Box::pin(async move {
                let link = self
                    .network
                    .attach(&link_owner(id), namespace, crate::model::Isolation::Container, Rules::default())
                    .await?;
                self.bucket_links.lock().insert(id, link);
                Ok(())
            })
        });
        let hint = if is_listed || bucket.endpoint.is_none() {
            ""
        } else {
            " (a private address needs \"serve --private-hosts\")"
        };
        self.buckets.start(id, spec, wiring).await.map_err(|error| Error::invalid(format!("{error:#}{hint}")))
    }

    /// For the rclones that have outlived an earlier server.
    pub(crate) async fn adopt_buckets(&self) -> Result<()> {
        for (id, _) in self.with_pool(Pool::caches).await? {
            let link = self.network.adopt(&link_owner(id), Rules::default()).await?;
            self.bucket_links.lock().insert(id, link);
        }
        Ok(())
    }

    /// For a sandbox with a memory image, which a bucket that is away for a moment must not cost it.
    pub(crate) async fn await_buckets(&self, record: &model::Sandbox) -> Result<()> {
        for mount in record.mounts.iter().filter(|mount| matches!(mount.source, MountSource::Bucket(_))) {
            if let Err(error) = self.open_mount(&self.plan(record), &record.team, mount).await
                && !Buckets::is_refusal(&error.message)
            {
                let message = format!(
                    "cannot mount {:?}: {error}; try again, or use \"hibernal resume --no-memory\"",
                    mount.path
                );
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
        }
        Ok(())
    }

    async fn pending_uploads(&self, id: u64) -> Result<Vec<PathBuf>> {
        self.with_pool(move |pool| Ok(Buckets::pending(&pool.top(Kind::Cache, id)))).await
    }

    /// Returns once every file that the sandbox has written and closed so far is in its bucket.
    pub(crate) async fn flush_buckets(&self, sandbox: &Sandbox) -> Result<()> {
        let (record, began) = (sandbox.record(), Instant::now());
        for mount in &record.mounts {
            let MountSource::Bucket(bucket) = &mount.source else { continue };
            let inside = |file: &Path| mount.path.join(file.strip_prefix(&bucket.location).unwrap_or(file));
            let id = cache_of(&record.id, &mount.path);
            let mut awaited = self.pending_uploads(id).await?;
            while !awaited.is_empty() {
                let live = sandbox.live();
                let open = self
                    .with_pool(move |_| Ok(live.map(|live| live.instance.open_files()).unwrap_or_default()))
                    .await?;
                tokio::time::sleep(FLUSH_POLL).await;
                let pending: std::collections::HashSet<_> =
                    self.pending_uploads(id).await?.into_iter().collect();
                awaited.retain(|file| pending.contains(file) && !open.contains(&inside(file)));
                if let Some(file) = awaited
                    .first()
                    .filter(|_| began.elapsed() > FLUSH_PATIENCE || self.stopping.is_cancelled())
                {
                    let complaint = Buckets::complaint(&self.pool.top(Kind::Cache, id));
                    let message = format!(
                        "{:?} is not in its bucket yet, and is still being tried. {complaint}",
                        inside(file)
                    );
                    return Err(Error::new(ErrorKind::Unavailable, message));
                }
            }
        }
        Ok(())
    }

    /// Starts a new rclone for a sandbox that has processes, where the last has ended or never came up.
    async fn mend(self: &Arc<Self>, id: u64, sandbox: &Sandbox) -> Result<()> {
        let turn = sandbox.turn().await;
        let record = turn.record();
        let mount = record.mounts.iter().find(|mount| cache_of(&record.id, &mount.path) == id);
        let is_down = self.buckets.find(id, &self.pool.top(Kind::Cache, id)).is_none();
        let Some((live, mount)) = turn.live().zip(mount).filter(|_| is_down) else { return Ok(()) };
        live.instance.replace(&self.open_mount(&self.plan(&record), &record.team, mount).await?).await?;
        let detail =
            format!("{:?} was down, and is mounted again; files that were open there are not", mount.path);
        let event = Event::now(EventKind::MountFailed, Reason::Store).about(detail);
        self.catalog.defer(Change::AddEvent { sandbox: record.id.clone(), event }).await;
        Ok(())
    }

    /// Ends the rclone and deletes the cache, unless either is needed. False if they stay. With `revives`, an rclone
    /// that has ended too early is started again.
    async fn sweep(self: &Arc<Self>, id: u64, owner: &str, revives: bool) -> Result<bool> {
        let sandbox = match self.load_named(owner).await {
            Err(error) if matches!(error.kind, ErrorKind::NoSandbox | ErrorKind::Elsewhere(_)) => None,
            found => Some(found?),
        };
        let cache = self.pool.top(Kind::Cache, id);
        drop(Buckets::trim_log(&cache));
        if let Some(sandbox) = sandbox.as_ref().filter(|sandbox| sandbox.live().is_some()) {
            if revives && self.buckets.find(id, &cache).is_none() {
                self.mend(id, sandbox).await?;
            }
            return Ok(false);
        }
        let turn = futures_util::future::OptionFuture::from(sandbox.as_ref().map(Sandbox::turn)).await;
        let is_pending = !self.pending_uploads(id).await?.is_empty();
        let is_needed = match turn.as_ref().map(|turn| (turn.live(), turn.record())) {
            Some((Some(_), _)) => true,
            // Old files must not overwrite what the sandbox has written on another server.
            Some((_, record)) if is_pending && self.saver.has_lost(&record) => {
                self.buckets.stop(id).await.map(|()| true)?
            }
            Some((_, record)) if is_pending => {
                let mount = record.mounts.iter().find(|mount| cache_of(&record.id, &mount.path) == id);
                if let Some(mount) = mount.filter(|_| revives && self.saver.knows_standing()) {
                    self.open_mount(&self.plan(&record), &record.team, mount).await?;
                }
                !matches!(record.state, State::Purged { .. })
                    || record.changed_at + LAST_UPLOADS > jiff::Timestamp::now()
            }
            Some(_) => false,
            None => {
                let age =
                    cache.metadata().and_then(|found| found.modified()).ok().and_then(|at| at.elapsed().ok());
                !self.stopping.is_cancelled() && age < Some(UNCLAIMED_GRACE)
            }
        };
        if !is_needed {
            self.buckets.stop(id).await?;
            self.bucket_links.lock().remove(&id);
            self.with_pool(move |pool| pool.delete(id)).await?;
        }
        Ok(!is_needed)
    }

    /// For a server that stops. True if any rclone has to go on.
    pub(crate) async fn wind_down_buckets(self: &Arc<Self>) -> Result<bool> {
        let mut is_busy = false;
        for (id, owner) in self.with_pool(Pool::caches).await? {
            is_busy |= !self.sweep(id, &owner, false).await?;
        }
        Ok(is_busy)
    }
}

pub(crate) async fn run(engine: Arc<Engine>) {
    let mut retries = HashMap::new();
    while engine.stopping.run_until_cancelled(tokio::time::sleep(SWEEP)).await.is_some() {
        retries.retain(|_, at| *at > Instant::now());
        for (id, owner) in engine.with_pool(Pool::caches).await.unwrap_or_default() {
            if let Err(error) = engine.sweep(id, &owner, !retries.contains_key(&id)).await {
                retries.insert(id, Instant::now() + RETRY);
                tracing::warn!(sandbox = owner, "cannot start a bucket's rclone again: {error}");
            }
        }
    }
}
