-- Format 1. A released format never changes: add a migration, and raise the version.

CREATE TABLE meta (
    key   TEXT PRIMARY KEY,
    value TEXT NOT NULL                -- JSON
);

CREATE TABLE runs (
    id             INTEGER PRIMARY KEY,
    command        TEXT NOT NULL,
    started        TEXT NOT NULL,      -- ISO 8601, UTC
    settings       TEXT NOT NULL,      -- JSON: options and versions
    steps          INTEGER NOT NULL DEFAULT 0,
    search_seconds REAL NOT NULL DEFAULT 0,
    stop_reason    TEXT                -- NULL while it runs, or if it was killed
);

CREATE TABLE regions (
    id          INTEGER PRIMARY KEY,
    description TEXT NOT NULL UNIQUE   -- JSON with a "kind"; it applies around a seed
);

CREATE TABLE cases (
    id        INTEGER PRIMARY KEY,
    run       INTEGER NOT NULL REFERENCES runs,
    seed      INTEGER NOT NULL REFERENCES cases,  -- a seed names itself
    parent    INTEGER REFERENCES cases,
    region    INTEGER REFERENCES regions,
    data_row  INTEGER,                 -- a seed's row in the user's data
    generator TEXT NOT NULL,
    encoding  TEXT NOT NULL,           -- of input, such as "npy+zlib"
    input     BLOB NOT NULL,
    expected  TEXT NOT NULL,           -- JSON
    observed  TEXT NOT NULL,           -- JSON
    verdict   TEXT NOT NULL,
    oracle    TEXT,
    distance  REAL NOT NULL,           -- from the seed, in the region's norm
    details   TEXT NOT NULL DEFAULT '{}'  -- JSON: whatever else a generator or oracle records
);

CREATE TABLE criteria (
    id         INTEGER PRIMARY KEY,
    name       TEXT NOT NULL,
    text       TEXT NOT NULL,          -- as the user wrote it
    parameters TEXT NOT NULL,          -- JSON, with the defaults filled in
    groups     TEXT,                   -- JSON: requirements per layer; NULL for a plain count
    state      BLOB                    -- what a criterion learned, such as ranges
);

-- Lists of ids are little-endian int64 differences, compressed with zlib.
CREATE TABLE witnesses (
    criterion    INTEGER NOT NULL REFERENCES criteria,
    witness      INTEGER NOT NULL REFERENCES cases,
    partner      INTEGER REFERENCES cases,  -- where a requirement takes a pair
    requirements BLOB NOT NULL
);

CREATE TABLE proofs (
    id           INTEGER PRIMARY KEY,
    run          INTEGER NOT NULL REFERENCES runs,
    criterion    INTEGER REFERENCES criteria,  -- NULL for the proof of a property
    method       TEXT NOT NULL,
    region       INTEGER NOT NULL REFERENCES regions,
    seeds        BLOB NOT NULL,        -- it holds in the region around each of these cases
    requirements BLOB NOT NULL,        -- those that are unreachable there
    details      TEXT NOT NULL DEFAULT '{}'
);

CREATE TABLE progress (
    run       INTEGER NOT NULL REFERENCES runs,
    criterion INTEGER NOT NULL REFERENCES criteria,
    series    TEXT NOT NULL,           -- "search", or "random" for the baseline
    seconds   REAL NOT NULL,
    inputs    INTEGER NOT NULL,        -- judged so far
    covered   INTEGER NOT NULL
);
