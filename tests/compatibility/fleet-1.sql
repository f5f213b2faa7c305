SELECT pg_catalog.set_config('search_path', '', false);
CREATE SCHEMA runcap;
CREATE TABLE runcap.alerts (
    id text NOT NULL COLLATE pg_catalog."C",
    "time" double precision NOT NULL,
    kind text NOT NULL COLLATE pg_catalog."C",
    message text NOT NULL COLLATE pg_catalog."C",
    run text COLLATE pg_catalog."C",
    details text NOT NULL COLLATE pg_catalog."C",
    topic text NOT NULL COLLATE pg_catalog."C",
    place bigint NOT NULL
);
CREATE TABLE runcap.breakers (
    name text NOT NULL COLLATE pg_catalog."C",
    failures bigint NOT NULL,
    open_until double precision,
    hint text COLLATE pg_catalog."C"
);
CREATE TABLE runcap.calls (
    id text NOT NULL COLLATE pg_catalog."C",
    "time" double precision NOT NULL,
    run text NOT NULL COLLATE pg_catalog."C",
    ancestors text NOT NULL COLLATE pg_catalog."C",
    key text COLLATE pg_catalog."C",
    labels text NOT NULL COLLATE pg_catalog."C",
    step bigint NOT NULL,
    attempt bigint NOT NULL,
    api text NOT NULL COLLATE pg_catalog."C",
    host text NOT NULL COLLATE pg_catalog."C",
    model text NOT NULL COLLATE pg_catalog."C",
    output_cap bigint,
    bounded integer NOT NULL,
    would_refuse text COLLATE pg_catalog."C",
    held_nanos bigint NOT NULL,
    owner text COLLATE pg_catalog."C",
    input_tokens bigint NOT NULL,
    cache_read_tokens bigint NOT NULL,
    cache_write_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    nanos bigint NOT NULL,
    saved_nanos bigint NOT NULL,
    total_nanos bigint NOT NULL,
    basis text NOT NULL COLLATE pg_catalog."C",
    outcome text NOT NULL COLLATE pg_catalog."C",
    status integer,
    stop_reason text COLLATE pg_catalog."C",
    seconds double precision
);
CREATE TABLE runcap.chores (
    name text NOT NULL COLLATE pg_catalog."C",
    due double precision NOT NULL
);
CREATE TABLE runcap.deliveries (
    alert text NOT NULL COLLATE pg_catalog."C",
    hook text NOT NULL COLLATE pg_catalog."C",
    state text NOT NULL COLLATE pg_catalog."C",
    attempts bigint NOT NULL,
    due double precision,
    error text COLLATE pg_catalog."C"
);
CREATE TABLE runcap.entries (
    run text NOT NULL COLLATE pg_catalog."C",
    seq bigint NOT NULL,
    "time" double precision NOT NULL,
    kind text NOT NULL COLLATE pg_catalog."C",
    body text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE runcap.jobs (
    id text NOT NULL COLLATE pg_catalog."C",
    agent text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    task text COLLATE pg_catalog."C",
    task_hash text NOT NULL COLLATE pg_catalog."C",
    labels text NOT NULL COLLATE pg_catalog."C",
    folder text NOT NULL COLLATE pg_catalog."C",
    place bigint NOT NULL,
    submitted double precision NOT NULL,
    changed double precision NOT NULL,
    due double precision NOT NULL,
    state text NOT NULL COLLATE pg_catalog."C",
    owner text COLLATE pg_catalog."C",
    deliveries bigint NOT NULL,
    crashes bigint NOT NULL,
    crash_step bigint NOT NULL,
    setbacks bigint NOT NULL,
    limits text NOT NULL COLLATE pg_catalog."C",
    retry_epoch bigint,
    scope text COLLATE pg_catalog."C",
    reason text COLLATE pg_catalog."C",
    message text COLLATE pg_catalog."C"
);
CREATE TABLE runcap.latches (
    name text NOT NULL COLLATE pg_catalog."C",
    "time" double precision NOT NULL,
    reason text NOT NULL COLLATE pg_catalog."C",
    run text COLLATE pg_catalog."C"
);
CREATE TABLE runcap.nested_calls (
    run text NOT NULL COLLATE pg_catalog."C",
    call text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE runcap.owners (
    id text NOT NULL COLLATE pg_catalog."C",
    machine text NOT NULL COLLATE pg_catalog."C",
    pid bigint NOT NULL,
    expires double precision NOT NULL
);
CREATE TABLE runcap.pauses (
    scope text NOT NULL COLLATE pg_catalog."C",
    agent text NOT NULL COLLATE pg_catalog."C",
    terms text NOT NULL COLLATE pg_catalog."C",
    binds_others integer NOT NULL,
    message text NOT NULL COLLATE pg_catalog."C",
    "time" double precision NOT NULL
);
CREATE TABLE runcap.periods (
    ends bigint NOT NULL,
    starts bigint NOT NULL,
    label text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE runcap.runcap_format (
    version integer NOT NULL
);
CREATE TABLE runcap.runs (
    id text NOT NULL COLLATE pg_catalog."C",
    kind text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    key text COLLATE pg_catalog."C",
    task text COLLATE pg_catalog."C",
    task_hash text COLLATE pg_catalog."C",
    model text COLLATE pg_catalog."C",
    labels text NOT NULL COLLATE pg_catalog."C",
    parent text COLLATE pg_catalog."C",
    ancestors text NOT NULL COLLATE pg_catalog."C",
    watch integer NOT NULL,
    started double precision NOT NULL,
    touched double precision NOT NULL,
    ended double precision,
    status text NOT NULL COLLATE pg_catalog."C",
    reason text COLLATE pg_catalog."C",
    scope text COLLATE pg_catalog."C",
    message text COLLATE pg_catalog."C",
    interrupted integer NOT NULL,
    stop_reason text COLLATE pg_catalog."C",
    stop_scope text COLLATE pg_catalog."C",
    stop_message text COLLATE pg_catalog."C",
    owner text COLLATE pg_catalog."C",
    epoch bigint NOT NULL,
    crashes bigint NOT NULL,
    descendants bigint NOT NULL,
    limit_nanos bigint,
    limit_steps bigint,
    limit_tokens bigint,
    limit_seconds double precision,
    active_seconds double precision NOT NULL,
    active_since double precision,
    spent_nanos bigint NOT NULL,
    held_nanos bigint NOT NULL,
    reserved_nanos bigint NOT NULL,
    tokens bigint NOT NULL,
    held_tokens bigint NOT NULL,
    reserved_tokens bigint NOT NULL,
    steps bigint NOT NULL,
    held_steps bigint NOT NULL,
    attempts bigint NOT NULL,
    unbounded bigint NOT NULL
);
CREATE TABLE runcap.tool_calls (
    run text NOT NULL COLLATE pg_catalog."C",
    step bigint NOT NULL,
    place bigint NOT NULL,
    call_id text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    arguments text COLLATE pg_catalog."C",
    "time" double precision NOT NULL,
    verdict text NOT NULL COLLATE pg_catalog."C",
    evidence text COLLATE pg_catalog."C",
    state text NOT NULL COLLATE pg_catalog."C",
    executions bigint NOT NULL,
    seconds double precision,
    result_chars bigint NOT NULL,
    result text COLLATE pg_catalog."C"
);
CREATE TABLE runcap.usage (
    ends bigint NOT NULL,
    starts bigint NOT NULL,
    label text NOT NULL COLLATE pg_catalog."C",
    value text NOT NULL COLLATE pg_catalog."C",
    spent_nanos bigint NOT NULL,
    held_nanos bigint NOT NULL,
    calls bigint NOT NULL
);
INSERT INTO runcap.alerts VALUES ('eda8f2cad69efa91c9c4ce0e', 1798284665.633755, 'limit', 'Run 8ad725765fbd (fleet, key stopped) was stopped. The run''s limit of 1 step was reached: 1 step used, and the next call needs 1 step beside the 1 step set aside for a closing answer. To go on, resume with a higher limit: runcap resume 8ad725765fbd --steps N', '8ad725765fbd', '{"reason": "steps", "scope": "run", "usd": 0.000384, "labels": {}}', '0d37e29e316dac34f433e19d', 1);
INSERT INTO runcap.alerts VALUES ('e4e89addaf058f058dba1175', 1798284665.886732, 'threshold', 'The limit of 3 calls per day for user ''ada'' is 100% used: 3 calls so far. It starts again at 2026-12-27 00:00 UTC.', '5d4a3d9a14d5', '{"reason": "calls", "scope": "limit:day:user=ada", "usd": null, "labels": {"user": "ada"}}', '1bc3d9d7ca7eb4eeca87702c', 1);
INSERT INTO runcap.alerts VALUES ('56bb9166329c65de5327ccb6', 1798284665.977865, 'tripwire', 'Run 5d4a3d9a14d5 (key cap, user=ada) met the tripwire ''day:user=ada''. The limit of 3 calls per day for user ''ada'' was reached: 3 calls used, and the next call needs 1 call. It is a tripwire, so calls are refused until: runcap reset', '5d4a3d9a14d5', '{"reason": "calls", "scope": "limit:day:user=ada", "usd": null, "labels": {"user": "ada"}}', 'c33f3fc7b9fc65023ebfaafd', 1);
INSERT INTO runcap.calls VALUES ('066387c6b2787c716d8cdf', 1798284665.595489, '8ad725765fbd', '', 'stopped', '{}', 1, 1, 'anthropic-messages', '127.0.0.1:33519', 'claude-opus-5-5', 16000, 1, NULL, 331475000, NULL, 76, 0, 0, 4, 384000, 0, 384000, 'reported', 'ok', 200, 'tool_use', 0.01578497886657715);
INSERT INTO runcap.calls VALUES ('066387c6b466626e50ea0b', 1798284665.711079, '5d4a3d9a14d5', '', 'cap', '{"user": "ada"}', 1, 1, 'openai-responses', '127.0.0.1:33519', 'gpt-6.1-sol', 16000, 1, NULL, 165137500, NULL, 15, 0, 0, 2, 50000, 0, 50000, 'reported', 'ok', 200, 'completed', 0.01992511749267578);
INSERT INTO runcap.calls VALUES ('066387c6b5bffe450a532a', 1798284665.799427, '5d4a3d9a14d5', '', 'cap', '{"user": "ada"}', 2, 1, 'openai-responses', '127.0.0.1:33519', 'gpt-6.1-sol', 16000, 1, NULL, 160677500, NULL, 15, 0, 0, 2, 50000, 0, 100000, 'reported', 'ok', 200, 'completed', 0.008321046829223633);
INSERT INTO runcap.calls VALUES ('066387c6b6e2f2cd687f12', 1798284665.873884, '5d4a3d9a14d5', '', 'cap', '{"user": "ada"}', 3, 1, 'openai-responses', '127.0.0.1:33519', 'gpt-6.1-sol', 16000, 1, NULL, 160677500, NULL, 15, 0, 0, 2, 50000, 0, 150000, 'reported', 'ok', 200, 'completed', 0.010987043380737305);
INSERT INTO runcap.entries VALUES ('8ad725765fbd', 0, 1798284665.57981, 'setup', '{"fingerprint":{"model":"claude-opus-5-5","api":"anthropic-messages","system prompt":"12ae32cb1ec02d01eda3581b127c1fee3b0dc53572ed6baf239721a03d82e126","tool set":"46844e5acfc0d9d7aa228d8ac835d2c23df8bc9497d6c5f0a6bf36905da3afdc"},"origin":null,"needs_code":true,"system":null,"items":[{"role":"user","content":"Read"}]}');
INSERT INTO runcap.entries VALUES ('8ad725765fbd', 1, 1798284665.61873, 'reply', '{"step":1,"as":"tools","text":"","items":[{"role":"assistant","content":[{"type":"tool_use","id":"toolu_58d41fb6ecdcf1512949e795","name":"read","input":{"page":1}}]}],"counted":[1,"f430e673d93a",76,4]}');
INSERT INTO runcap.entries VALUES ('c60f047b2131', 0, 1798284668.400984, 'setup', '{"fingerprint":{"model":"claude-opus-5-5","api":"anthropic-messages","system prompt":"12ae32cb1ec02d01eda3581b127c1fee3b0dc53572ed6baf239721a03d82e126","tool set":"46844e5acfc0d9d7aa228d8ac835d2c23df8bc9497d6c5f0a6bf36905da3afdc"},"origin":{"agent":"fleet:agent","folder":"/tmp/runcap-d4upcv_2"},"needs_code":true,"system":null,"items":[{"role":"user","content":"Wait for the reset"}]}');
INSERT INTO runcap.jobs VALUES ('fae82c275674fbe2', 'fleet:agent', 'fleet', 'paused', 'Wait for the reset', 'bccb177912c82aa519e4d7f79d014e17c42a3415ea1c3986ff54eb14da17de79', '{"user": "ada"}', '/tmp/runcap-d4upcv_2', 0, 1798284665.563611, 1798284668.450562, 0, 'paused', NULL, 1, 0, 0, 0, '{}', NULL, 'limit:day:user=ada', NULL, NULL);
INSERT INTO runcap.jobs VALUES ('130e98925798eba3', 'fleet:agent', 'fleet', 'queued', 'Wait for a worker', 'bee82f5fc1de1156ea6507c13e2c6dd04ffef5ee2b517cf798664a2d5bc11fa2', '{"user": "bo"}', '/tmp/runcap-d4upcv_2', 0, 1798284668.581658, 1798284668.581658, 0, 'waiting', NULL, 0, 0, 0, 0, '{}', NULL, NULL, NULL, NULL);
INSERT INTO runcap.latches VALUES ('day:user=ada', 1798284665.968968, 'calls', '5d4a3d9a14d5');
INSERT INTO runcap.pauses VALUES ('limit:day:user=ada', 'fleet:agent', 'blocked', 1, 'The standing limit ''day:user=ada'' was reached. It is a tripwire, so calls are refused until: runcap reset', 1798284668.450562);
INSERT INTO runcap.periods VALUES (1798329600, 1798243200, 'user');
INSERT INTO runcap.runcap_format VALUES (1);
INSERT INTO runcap.runs VALUES ('8ad725765fbd', 'agent', 'fleet', 'stopped', 'Read', '9b9a8d05a7ec353bda84f9c1bb3178c299de3001b5e970508ddc889c487f92ca', 'claude-opus-5-5', '{}', NULL, '', 0, 1798284665.57981, 1798284665.643753, 1798284665.643753, 'stopped', 'steps', 'run', 'The run''s limit of 1 step was reached: 1 step used, and the next call needs 1 step beside the 1 step set aside for a closing answer. To go on, resume with a higher limit: runcap resume 8ad725765fbd --steps N', 0, 'steps', 'run', 'The run''s limit of 1 step was reached: 1 step used, and the next call needs 1 step beside the 1 step set aside for a closing answer. To go on, resume with a higher limit: runcap resume 8ad725765fbd --steps N', NULL, 0, 0, 0, 1000000000, 1, NULL, 600, 0.06257202100005088, NULL, 384000, 0, 0, 80, 0, 0, 1, 0, 0, 0);
INSERT INTO runcap.runs VALUES ('5d4a3d9a14d5', 'cap', '', 'cap', NULL, NULL, NULL, '{"user": "ada"}', NULL, '', 0, 1798284665.64938, 1798284665.981245, 1798284665.981245, 'stopped', 'calls', 'limit:day:user=ada', 'The limit of 3 calls per day for user ''ada'' was reached: 3 calls used, and the next call needs 1 call. It is a tripwire, so calls are refused until: runcap reset', 0, 'calls', 'limit:day:user=ada', 'The limit of 3 calls per day for user ''ada'' was reached: 3 calls used, and the next call needs 1 call. It is a tripwire, so calls are refused until: runcap reset', NULL, 0, 0, 0, NULL, NULL, NULL, NULL, 0.3311111770003663, NULL, 150000, 0, 0, 51, 0, 0, 3, 0, 0, 0);
INSERT INTO runcap.runs VALUES ('c60f047b2131', 'agent', 'fleet', 'paused', 'Wait for the reset', 'bccb177912c82aa519e4d7f79d014e17c42a3415ea1c3986ff54eb14da17de79', 'claude-opus-5-5', '{"user": "ada"}', NULL, '', 0, 1798284668.400984, 1798284668.440964, 1798284668.440964, 'stopped', 'calls', 'limit:day:user=ada', 'The standing limit ''day:user=ada'' was reached. It is a tripwire, so calls are refused until: runcap reset', 0, 'calls', 'limit:day:user=ada', 'The standing limit ''day:user=ada'' was reached. It is a tripwire, so calls are refused until: runcap reset', NULL, 0, 0, 0, 1000000000, 25, NULL, 600, 0.03844297500018001, NULL, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO runcap.tool_calls VALUES ('8ad725765fbd', 1, 0, 'toolu_58d41fb6ecdcf1512949e795', 'read', '{"page":1}', 1798284665.6192589, 'allow', NULL, 'ok', 1, 0.0009125410001615819, 14, 'Page 1 says 7.');
INSERT INTO runcap.usage VALUES (1798329600, 1798243200, 'user', '', 384000, 0, 1);
INSERT INTO runcap.usage VALUES (1798329600, 1798243200, 'user', 'ada', 150000, 0, 3);
ALTER TABLE ONLY runcap.alerts
    ADD CONSTRAINT alerts_pkey PRIMARY KEY (id);
ALTER TABLE ONLY runcap.breakers
    ADD CONSTRAINT breakers_pkey PRIMARY KEY (name);
ALTER TABLE ONLY runcap.calls
    ADD CONSTRAINT calls_pkey PRIMARY KEY (id);
ALTER TABLE ONLY runcap.chores
    ADD CONSTRAINT chores_pkey PRIMARY KEY (name);
ALTER TABLE ONLY runcap.deliveries
    ADD CONSTRAINT deliveries_pkey PRIMARY KEY (alert, hook);
ALTER TABLE ONLY runcap.entries
    ADD CONSTRAINT entries_pkey PRIMARY KEY (run, seq);
ALTER TABLE ONLY runcap.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY runcap.latches
    ADD CONSTRAINT latches_pkey PRIMARY KEY (name);
ALTER TABLE ONLY runcap.nested_calls
    ADD CONSTRAINT nested_calls_pkey PRIMARY KEY (run, call);
ALTER TABLE ONLY runcap.owners
    ADD CONSTRAINT owners_pkey PRIMARY KEY (id);
ALTER TABLE ONLY runcap.pauses
    ADD CONSTRAINT pauses_pkey PRIMARY KEY (scope, agent);
ALTER TABLE ONLY runcap.periods
    ADD CONSTRAINT periods_pkey PRIMARY KEY (ends, starts, label);
ALTER TABLE ONLY runcap.runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY runcap.tool_calls
    ADD CONSTRAINT tool_calls_pkey PRIMARY KEY (run, step, place);
ALTER TABLE ONLY runcap.usage
    ADD CONSTRAINT usage_pkey PRIMARY KEY (ends, starts, label, value);
CREATE INDEX alerts_by_time ON runcap.alerts USING btree ("time");
CREATE INDEX alerts_by_topic ON runcap.alerts USING btree (topic, place);
CREATE INDEX calls_by_run ON runcap.calls USING btree (run);
CREATE INDEX calls_by_time ON runcap.calls USING btree ("time");
CREATE INDEX calls_in_flight ON runcap.calls USING btree (owner) WHERE (owner IS NOT NULL);
CREATE INDEX deliveries_due ON runcap.deliveries USING btree (hook, due) WHERE (due IS NOT NULL);
CREATE UNIQUE INDEX jobs_by_key ON runcap.jobs USING btree (key, name);
CREATE INDEX jobs_by_state ON runcap.jobs USING btree (state, submitted, place);
CREATE UNIQUE INDEX runs_by_key ON runcap.runs USING btree (name, key) WHERE (key IS NOT NULL);
CREATE INDEX runs_by_owner ON runcap.runs USING btree (owner) WHERE (owner IS NOT NULL);
CREATE INDEX runs_by_parent ON runcap.runs USING btree (parent) WHERE (parent IS NOT NULL);
CREATE INDEX runs_by_start ON runcap.runs USING btree (started);
