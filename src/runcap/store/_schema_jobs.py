"""Background jobs, and what they wait for. A job's run is the one with its name and key."""

TABLES = """
CREATE TABLE jobs (
    id TEXT PRIMARY KEY, agent TEXT NOT NULL, name TEXT NOT NULL, key TEXT NOT NULL, task TEXT,
    task_hash TEXT NOT NULL, labels TEXT NOT NULL, folder TEXT NOT NULL, place BIGINT NOT NULL,
    submitted DOUBLE PRECISION NOT NULL, changed DOUBLE PRECISION NOT NULL, due DOUBLE PRECISION NOT NULL,
    state TEXT NOT NULL, owner TEXT, deliveries BIGINT NOT NULL, crashes BIGINT NOT NULL,
    crash_step BIGINT NOT NULL, setbacks BIGINT NOT NULL, limits TEXT NOT NULL, retry_epoch BIGINT,
    scope TEXT, reason TEXT, message TEXT
);
CREATE UNIQUE INDEX jobs_by_key ON jobs (key, name);
CREATE INDEX jobs_by_state ON jobs (state, submitted, place);

CREATE TABLE pauses (
    scope TEXT NOT NULL, agent TEXT NOT NULL, terms TEXT NOT NULL, binds_others INTEGER NOT NULL,
    message TEXT NOT NULL, time DOUBLE PRECISION NOT NULL, PRIMARY KEY (scope, agent)
) {compact}
"""
