"""The tables of alerts and upkeep. A `hook` is the hash of a webhook's URL, which is a secret."""

TABLES = """
CREATE TABLE alerts (
    id TEXT PRIMARY KEY, time DOUBLE PRECISION NOT NULL, kind TEXT NOT NULL, message TEXT NOT NULL,
    run TEXT, details TEXT NOT NULL, topic TEXT NOT NULL, place BIGINT NOT NULL
);
CREATE INDEX alerts_by_time ON alerts (time);
CREATE INDEX alerts_by_topic ON alerts (topic, place);

CREATE TABLE deliveries (
    alert TEXT NOT NULL, hook TEXT NOT NULL, state TEXT NOT NULL, attempts BIGINT NOT NULL,
    due DOUBLE PRECISION, error TEXT, PRIMARY KEY (alert, hook)
) {compact};
CREATE INDEX deliveries_due ON deliveries (hook, due) WHERE due IS NOT NULL;

CREATE TABLE chores (name TEXT PRIMARY KEY, due DOUBLE PRECISION NOT NULL) {compact}
"""
