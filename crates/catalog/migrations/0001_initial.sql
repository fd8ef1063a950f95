-- One schema for SQLite and PostgreSQL. Times are microseconds since 1970.
-- A `record` column holds the whole record as JSON; the columns beside it repeat what queries need.

-- Each change gives a team the highest revision of all, by which the nodes of a cluster find it.
CREATE TABLE teams (
    id TEXT PRIMARY KEY,
    revision BIGINT NOT NULL,
    record TEXT NOT NULL
);

CREATE TABLE team_events (
    team TEXT NOT NULL REFERENCES teams (id),
    sequence BIGINT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (team, sequence)
);

-- `seen_at` is when its sandboxes' processes were last known to be there.
CREATE TABLE nodes (
    id TEXT PRIMARY KEY,
    boot_id TEXT NOT NULL,
    seen_at BIGINT NOT NULL DEFAULT 0
);

-- Only in PostgreSQL: how often a node has started, which tells its processes apart, and how often it has committed.
CREATE TABLE writers (
    node TEXT PRIMARY KEY,
    starts BIGINT NOT NULL,
    commits BIGINT NOT NULL,
    is_fenced BIGINT NOT NULL
);

-- The nodes of a cluster. `life` is new with each start.
CREATE TABLE members (
    node TEXT PRIMARY KEY,
    life BIGINT NOT NULL,
    state TEXT NOT NULL,
    record TEXT NOT NULL
);

-- They end when their node starts again, or is lost.
CREATE TABLE locks (
    name TEXT PRIMARY KEY,
    node TEXT NOT NULL
);

-- What one node leaves for another to do.
CREATE TABLE notes (
    node TEXT NOT NULL,
    id TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (node, id)
);

-- A template that was replaced or removed has no tag, and stays while sandboxes or snapshots use it.
CREATE TABLE templates (
    id BIGINT PRIMARY KEY,
    team TEXT NOT NULL REFERENCES teams (id),
    record TEXT NOT NULL
);

-- The nodes that have a template in their pool, or are fetching it.
CREATE TABLE template_copies (
    template BIGINT NOT NULL REFERENCES templates (id) ON DELETE CASCADE,
    node TEXT NOT NULL,
    PRIMARY KEY (template, node)
);

CREATE TABLE tags (
    team TEXT NOT NULL REFERENCES teams (id),
    name TEXT NOT NULL,
    tag TEXT NOT NULL,
    template BIGINT NOT NULL REFERENCES templates (id),
    record TEXT NOT NULL,
    PRIMARY KEY (team, name, tag)
);
CREATE INDEX tags_by_template ON tags (template);

CREATE TABLE builds (
    id TEXT PRIMARY KEY,
    team TEXT NOT NULL REFERENCES teams (id),
    name TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    record TEXT NOT NULL,
    log TEXT NOT NULL
);
CREATE INDEX builds_by_age ON builds (team, created_at);

-- Subvolumes that can be made again, and the keys under which they are found.
CREATE TABLE cached_subvolumes (
    id BIGINT PRIMARY KEY,
    node TEXT NOT NULL,
    team TEXT NOT NULL REFERENCES teams (id),
    used_at BIGINT NOT NULL
);

CREATE TABLE cache_keys (
    node TEXT NOT NULL,
    key TEXT NOT NULL,
    subvolume BIGINT NOT NULL REFERENCES cached_subvolumes (id) ON DELETE CASCADE,
    note TEXT NOT NULL,
    PRIMARY KEY (node, key)
);
CREATE INDEX cache_keys_by_subvolume ON cache_keys (subvolume);

CREATE TABLE volumes (
    id TEXT PRIMARY KEY,
    team TEXT NOT NULL REFERENCES teams (id),
    node TEXT NOT NULL,
    name TEXT NOT NULL,
    record TEXT NOT NULL,
    UNIQUE (team, name)
);

CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    team TEXT NOT NULL REFERENCES teams (id),
    node TEXT NOT NULL,
    generation BIGINT NOT NULL,
    name TEXT,
    state TEXT NOT NULL,
    template BIGINT REFERENCES templates (id),
    template_name TEXT NOT NULL,
    parent TEXT,
    created_at BIGINT NOT NULL,
    changed_at BIGINT NOT NULL,
    due_at BIGINT,
    -- These two are what it counts toward its team's quota just now.
    cpus BIGINT NOT NULL,
    memory BIGINT NOT NULL,
    footprint BIGINT NOT NULL,
    request_key TEXT,
    record TEXT NOT NULL
);
CREATE INDEX sandboxes_by_request ON sandboxes (team, request_key) WHERE request_key IS NOT NULL;
CREATE UNIQUE INDEX sandboxes_own_their_name ON sandboxes (team, name)
    WHERE name IS NOT NULL AND state <> 'removed' AND state <> 'purged';
CREATE INDEX sandboxes_by_name ON sandboxes (team, name) WHERE name IS NOT NULL;
CREATE INDEX sandboxes_by_age ON sandboxes (team, created_at, id);
CREATE INDEX sandboxes_by_state ON sandboxes (node, state, changed_at);
CREATE INDEX sandboxes_by_template ON sandboxes (template);
CREATE INDEX sandboxes_by_due ON sandboxes (node, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX sandboxes_in_memory ON sandboxes (team) WHERE memory > 0;
CREATE INDEX sandboxes_to_resume ON sandboxes (node) WHERE cpus > 0 AND state <> 'running';
CREATE INDEX sandboxes_by_parent ON sandboxes (parent) WHERE parent IS NOT NULL;

CREATE TABLE sandbox_metadata (
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (sandbox, key)
);

CREATE TABLE sandbox_volumes (
    volume TEXT NOT NULL,
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    PRIMARY KEY (volume, sandbox)
);
CREATE INDEX sandbox_volumes_by_sandbox ON sandbox_volumes (sandbox);

CREATE TABLE commands (
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    id TEXT NOT NULL,
    team TEXT NOT NULL,
    service TEXT,
    started_at BIGINT NOT NULL,
    record TEXT NOT NULL,
    outcome TEXT,
    output_end BIGINT NOT NULL DEFAULT 0,
    output TEXT,
    PRIMARY KEY (sandbox, id)
);
CREATE INDEX commands_by_age ON commands (sandbox, started_at);

-- `changed_at` is set until the store has the row.
CREATE TABLE operations (
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    key TEXT NOT NULL,
    stage TEXT NOT NULL,
    command TEXT,
    began_at BIGINT NOT NULL,
    changed_at BIGINT,
    record TEXT NOT NULL,
    PRIMARY KEY (sandbox, key)
);
CREATE INDEX operations_by_age ON operations (sandbox, began_at, key);
CREATE INDEX operations_by_stage ON operations (sandbox, stage);
CREATE INDEX operations_unsaved ON operations (sandbox) WHERE changed_at IS NOT NULL;

CREATE TABLE events (
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    sequence BIGINT NOT NULL,
    team TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (sandbox, sequence)
);

CREATE TABLE snapshots (
    id TEXT PRIMARY KEY,
    team TEXT NOT NULL REFERENCES teams (id),
    node TEXT NOT NULL,
    name TEXT,
    sandbox TEXT NOT NULL,
    template BIGINT NOT NULL REFERENCES templates (id),
    created_at BIGINT NOT NULL,
    expires_at BIGINT,
    footprint BIGINT NOT NULL,
    files BIGINT NOT NULL,
    image BIGINT NOT NULL,
    request_key TEXT,
    record TEXT NOT NULL,
    UNIQUE (team, name)
);
CREATE INDEX snapshots_by_age ON snapshots (team, created_at, id);
CREATE INDEX snapshots_by_request ON snapshots (team, request_key) WHERE request_key IS NOT NULL;
CREATE INDEX snapshots_by_node ON snapshots (node);
CREATE INDEX snapshots_by_sandbox ON snapshots (sandbox);
CREATE INDEX snapshots_by_template ON snapshots (template);
CREATE INDEX snapshots_by_expiry ON snapshots (node, expires_at) WHERE expires_at IS NOT NULL;

-- One for each sandbox that there has ever been. `ended_at` is the greatest integer while anything of it is left.
CREATE TABLE meters (
    sandbox TEXT PRIMARY KEY,
    team TEXT NOT NULL,
    began_at BIGINT NOT NULL,
    read_at BIGINT NOT NULL,
    ended_at BIGINT NOT NULL,
    labels TEXT NOT NULL,
    reading TEXT NOT NULL,
    gauges TEXT NOT NULL,
    metadata TEXT NOT NULL
);
CREATE INDEX meters_by_end ON meters (team, ended_at);

-- A meter's last reading in each hour in which it had an entry.
CREATE TABLE readings (
    sandbox TEXT NOT NULL,
    hour BIGINT NOT NULL,
    team TEXT NOT NULL,
    read_at BIGINT NOT NULL,
    is_saved BIGINT NOT NULL,
    reading TEXT NOT NULL,
    PRIMARY KEY (sandbox, hour)
);
CREATE INDEX readings_by_hour ON readings (team, hour, sandbox);
CREATE INDEX readings_unsaved ON readings (hour, team) WHERE is_saved = 0;

-- The only subvolumes that a server may delete: those being prepared, and those whose owner was purged.
CREATE TABLE disposable_subvolumes (
    node TEXT NOT NULL,
    id BIGINT NOT NULL,
    PRIMARY KEY (node, id)
);

-- One row: which store the installation has, and its claim to that.
CREATE TABLE membership (
    id BIGINT PRIMARY KEY CHECK (id = 1),
    record TEXT NOT NULL
);

-- What has changed since its last save, or has gone and must leave the store too. Written with the change itself.
CREATE TABLE unsaved (
    node TEXT NOT NULL,
    subject TEXT NOT NULL,
    marked_at BIGINT NOT NULL,
    PRIMARY KEY (node, subject)
);

-- The save from which a subvolume's next one starts, or from which it is fetched if it is not in the pool.
CREATE TABLE stored_subvolumes (
    id BIGINT PRIMARY KEY,
    record TEXT NOT NULL
);
