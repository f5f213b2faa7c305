SELECT pg_catalog.set_config('search_path', '', false);
CREATE SCHEMA runcap;
CREATE TABLE runcap.account_changes (
    label text NOT NULL COLLATE pg_catalog."C",
    value text NOT NULL COLLATE pg_catalog."C",
    number bigint NOT NULL,
    "time" double precision NOT NULL,
    action text NOT NULL COLLATE pg_catalog."C",
    per text COLLATE pg_catalog."C",
    nanos bigint,
    overdraft_nanos bigint,
    starts text COLLATE pg_catalog."C",
    key text COLLATE pg_catalog."C"
);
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
    seconds double precision,
    expected_nanos bigint DEFAULT 0 NOT NULL,
    request_id text COLLATE pg_catalog."C",
    account_limits text COLLATE pg_catalog."C",
    credit text COLLATE pg_catalog."C",
    handed_over bigint DEFAULT 0 NOT NULL
);
CREATE TABLE runcap.chores (
    name text NOT NULL COLLATE pg_catalog."C",
    due double precision NOT NULL
);
CREATE TABLE runcap.commits (
    link text NOT NULL COLLATE pg_catalog."C",
    number bigint NOT NULL,
    "time" double precision NOT NULL
);
CREATE TABLE runcap.credit_spent (
    label text NOT NULL COLLATE pg_catalog."C",
    value text NOT NULL COLLATE pg_catalog."C",
    "time" bigint NOT NULL,
    nanos bigint NOT NULL
);
CREATE TABLE runcap.credits (
    label text NOT NULL COLLATE pg_catalog."C",
    value text NOT NULL COLLATE pg_catalog."C",
    nanos bigint NOT NULL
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
CREATE TABLE runcap.gateway_keys (
    hash text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    labels text NOT NULL COLLATE pg_catalog."C",
    models text NOT NULL COLLATE pg_catalog."C",
    created double precision NOT NULL,
    expires double precision,
    revoked double precision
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
CREATE TABLE runcap.limits (
    label text NOT NULL COLLATE pg_catalog."C",
    value text NOT NULL COLLATE pg_catalog."C",
    per text NOT NULL COLLATE pg_catalog."C",
    nanos bigint NOT NULL,
    overdraft_nanos bigint NOT NULL,
    starts text COLLATE pg_catalog."C",
    timezone text COLLATE pg_catalog."C"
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
    fingerprint text NOT NULL COLLATE pg_catalog."C",
    binds_others integer NOT NULL,
    message text NOT NULL COLLATE pg_catalog."C",
    "time" double precision NOT NULL
);
CREATE TABLE runcap.periods (
    ends bigint NOT NULL,
    starts bigint NOT NULL,
    label text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE runcap.run_labels (
    label bigint NOT NULL,
    run text NOT NULL COLLATE pg_catalog."C"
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
    unbounded bigint NOT NULL,
    overdraft_nanos bigint DEFAULT 0 NOT NULL,
    expected_nanos bigint DEFAULT 0 NOT NULL,
    stop_limit_nanos bigint,
    stop_used_nanos bigint,
    stop_resets double precision,
    stop_fingerprint text COLLATE pg_catalog."C",
    pauses bigint DEFAULT 0 NOT NULL,
    raised_from text COLLATE pg_catalog."C",
    is_indexed integer DEFAULT 0 NOT NULL
);
CREATE TABLE runcap.stored_ids (
    hash text NOT NULL COLLATE pg_catalog."C",
    holder text NOT NULL COLLATE pg_catalog."C",
    "time" double precision NOT NULL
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
    result text COLLATE pg_catalog."C",
    approval text COLLATE pg_catalog."C",
    decided double precision
);
CREATE TABLE runcap.tripwires (
    name text NOT NULL COLLATE pg_catalog."C",
    "time" double precision NOT NULL,
    reason text NOT NULL COLLATE pg_catalog."C",
    run text COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    nanos bigint,
    calls bigint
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
INSERT INTO runcap.account_changes VALUES ('customer', 'acme', 1, 1798521591.117685, 'set', 'month', 0, 0, '2026-01-31', NULL);
INSERT INTO runcap.account_changes VALUES ('customer', 'acme', 2, 1798521591.12448, 'credit', NULL, 5000000000, NULL, NULL, 'invoice-1');
INSERT INTO runcap.alerts VALUES ('aedf178826b9c7839148f020', 1798521586.618845, 'limit', 'Run 61cfdb3ee167 (fleet, key stopped) was stopped. The run''s limit of 1 step was reached: 1 step used, and the next call needs 1 step beside the 1 step set aside for a closing answer. To go on, resume with a higher limit: runcap resume 61cfdb3ee167 --steps N', '61cfdb3ee167', '{"reason": "steps", "scope": "run", "usd": 0.000384, "labels": {}}', 'cea60c8af73281d0277802c7', 1);
INSERT INTO runcap.alerts VALUES ('9a51be4e3a69ee1d27279bab', 1798521586.864506, 'threshold', 'The limit of 3 calls per day for user ''ada'' is 100% used: 3 calls so far. It starts again at 2026-12-30 00:00 UTC.', '9a6927ad4c00', '{"reason": "calls", "scope": "limit:day:user=ada", "usd": null, "labels": {"user": "ada"}}', 'fb3df7466d675c327dcdcf0d', 1);
INSERT INTO runcap.alerts VALUES ('40c8305a06f3f61730ce320e', 1798521586.95156, 'tripwire', 'Run 9a6927ad4c00 (key cap, user=ada) met the tripwire ''day:user=ada''. The limit of 3 calls per day for user ''ada'' was reached: 3 calls used, and the next call needs 1 call. It is a tripwire, so calls are refused until: runcap reset', '9a6927ad4c00', '{"reason": "calls", "scope": "limit:day:user=ada", "usd": null, "labels": {"user": "ada"}}', '700ad8a37fbdc777a7b0037e', 1);
INSERT INTO runcap.calls VALUES ('0663bef049cdd7cfc62efe', 1798521586.57921, '61cfdb3ee167', '', 'stopped', '{}', 1, 1, 'anthropic-messages', '127.0.0.1:46503', 'claude-opus-5-5', 16000, 1, NULL, 331475000, NULL, 76, 0, 0, 4, 384000, 0, 384000, 'reported', 'ok', 200, 'tool_use', 0.016595840454101562, 10440000, 'req_a0305bcaf253ae68c84c7435', NULL, NULL, 0);
INSERT INTO runcap.calls VALUES ('0663bef04bd5401a852d40', 1798521586.703481, '9a6927ad4c00', '', 'cap', '{"user": "ada"}', 1, 1, 'openai-responses', '127.0.0.1:46503', 'gpt-6.1-sol', 16000, 1, NULL, 165137500, NULL, 15, 0, 0, 2, 50000, 0, 50000, 'reported', 'ok', 200, 'completed', 0.012349128723144531, 5040000, 'req_e1eb6ba211293b0eaf63df5d', NULL, NULL, 0);
INSERT INTO runcap.calls VALUES ('0663bef04cfa0d35aadcc5', 1798521586.777458, '9a6927ad4c00', '', 'cap', '{"user": "ada"}', 2, 1, 'openai-responses', '127.0.0.1:46503', 'gpt-6.1-sol', 16000, 1, NULL, 160677500, NULL, 15, 0, 0, 2, 50000, 0, 100000, 'reported', 'ok', 200, 'completed', 0.00625300407409668, 57500, 'req_7d030f88ffb5768f18a3f16c', NULL, NULL, 0);
INSERT INTO runcap.calls VALUES ('0663bef04de3516a028cdf', 1798521586.84026, '9a6927ad4c00', '', 'cap', '{"user": "ada"}', 3, 1, 'openai-responses', '127.0.0.1:46503', 'gpt-6.1-sol', 16000, 1, NULL, 160677500, NULL, 15, 0, 0, 2, 50000, 0, 150000, 'reported', 'ok', 200, 'completed', 0.01955103874206543, 57500, 'req_1f90fe03710557cb16cfdda2', NULL, NULL, 0);
INSERT INTO runcap.calls VALUES ('0663bef0a43d94abd5d541', 1798521592.535034, 'bcc84c27b31c', '', 'waiting', '{"customer": "acme"}', 1, 1, 'anthropic-messages', '127.0.0.1:46503', 'claude-opus-5-5', 16000, 1, NULL, 331470000, NULL, 76, 0, 0, 4, 384000, 0, 384000, 'reported', 'ok', 200, 'tool_use', 0.0186769962310791, 10440000, 'req_be4cd629cc61a1d6285d880e', '[["customer","month",0,0,"2026-01-31","UTC"]]', '{"customer": 384000}', 0);
INSERT INTO runcap.commits VALUES ('commit:96de818561885d04', 25, 1798521586.953387);
INSERT INTO runcap.commits VALUES ('commit:838c91f829a27636', 6, 1798521590.797075);
INSERT INTO runcap.commits VALUES ('commit:8ae95fc0e7ff2424', 1, 1798521592.083542);
INSERT INTO runcap.commits VALUES ('commit:67abe8f868efb890', 15, 1798521592.584329);
INSERT INTO runcap.credit_spent VALUES ('customer', 'acme', 1798521300, 384000);
INSERT INTO runcap.credits VALUES ('customer', 'acme', 4999616000);
INSERT INTO runcap.entries VALUES ('61cfdb3ee167', 0, 1798521586.555712, 'setup', '{"fingerprint":{"model":"claude-opus-5-5","api":"anthropic-messages","system prompt":"12ae32cb1ec02d01eda3581b127c1fee3b0dc53572ed6baf239721a03d82e126","tool set":"46844e5acfc0d9d7aa228d8ac835d2c23df8bc9497d6c5f0a6bf36905da3afdc"},"needs_code":true,"origin":{"agent":"fleet:brief","folder":"/tmp/runcap-liql0y4x"},"folder":"/tmp/runcap-liql0y4x","system":null,"task":"Read","items":[{"role":"user","content":"Read"}]}');
INSERT INTO runcap.entries VALUES ('61cfdb3ee167', 1, 1798521586.603736, 'reply', '{"step":1,"as":"tools","text":"","items":[{"role":"assistant","content":[{"type":"tool_use","id":"toolu_658a38f934f64e3ec5e95816","name":"read","input":{"page":1}}]}],"counted":[1,"f430e673d93a",76,4]}');
INSERT INTO runcap.entries VALUES ('3ac70d10bacd', 0, 1798521590.72305, 'setup', '{"fingerprint":{"model":"claude-opus-5-5","api":"anthropic-messages","system prompt":"12ae32cb1ec02d01eda3581b127c1fee3b0dc53572ed6baf239721a03d82e126","tool set":"46844e5acfc0d9d7aa228d8ac835d2c23df8bc9497d6c5f0a6bf36905da3afdc"},"needs_code":true,"origin":{"agent":"fleet:agent","folder":"/tmp/runcap-liql0y4x"},"folder":"/tmp/runcap-liql0y4x","system":null,"task":"Wait for the reset","items":[{"role":"user","content":"Wait for the reset"}]}');
INSERT INTO runcap.entries VALUES ('bcc84c27b31c', 0, 1798521592.488428, 'setup', '{"fingerprint":{"model":"claude-opus-5-5","api":"anthropic-messages","system prompt":"12ae32cb1ec02d01eda3581b127c1fee3b0dc53572ed6baf239721a03d82e126","tool set":"01f017e8216b2967d9681efed1541ddbae04ac94c244ac2999e778151a48baef"},"needs_code":true,"origin":null,"folder":"/tmp/runcap-liql0y4x","script":"/tmp/fixtures/make_fleet_fixture.py","system":null,"task":"Pay","items":[{"role":"user","content":"Pay"}]}');
INSERT INTO runcap.entries VALUES ('bcc84c27b31c', 1, 1798521592.574471, 'reply', '{"step":1,"as":"tools","text":"","items":[{"role":"assistant","content":[{"type":"tool_use","id":"toolu_b5a93bcd957f3c15ca2f8466","name":"pay","input":{"cents":5}}]}],"counted":[1,"f430e673d93a",76,4]}');
INSERT INTO runcap.gateway_keys VALUES ('d8fbaa3276cc17fa59b12f2f277b0b583502e8cde42419c39564f431ebf3b158', 'ada-laptop', '{"user": "ada"}', '[]', 1798521592.083929, NULL, NULL);
INSERT INTO runcap.jobs VALUES ('bcf0cb0cbccf8551', 'fleet:agent', 'fleet', 'paused', 'Wait for the reset', 'bccb177912c82aa519e4d7f79d014e17c42a3415ea1c3986ff54eb14da17de79', '{"user": "ada"}', '/tmp/runcap-liql0y4x', 0, 1798521586.540796, 1798521590.813987, 0, 'paused', NULL, 1, 0, 0, 0, '{}', NULL, 'limit:day:user=ada', NULL, NULL);
INSERT INTO runcap.jobs VALUES ('2497078bdbb561f5', 'fleet:agent', 'fleet', 'queued', 'Wait for a worker', 'bee82f5fc1de1156ea6507c13e2c6dd04ffef5ee2b517cf798664a2d5bc11fa2', '{"user": "bo"}', '/tmp/runcap-liql0y4x', 0, 1798521591.115618, 1798521591.115618, 0, 'waiting', NULL, 0, 0, 0, 0, '{}', NULL, NULL, NULL, NULL);
INSERT INTO runcap.limits VALUES ('customer', 'acme', 'month', 0, 0, '2026-01-31', 'UTC');
INSERT INTO runcap.pauses VALUES ('limit:day:user=ada', 'fleet:agent', 'blocked', 1, 'The standing limit ''day:user=ada'' was reached. It is a tripwire, so calls are refused until: runcap reset', 1798521590.813987);
INSERT INTO runcap.periods VALUES (1798588800, 1798502400, 'user');
INSERT INTO runcap.periods VALUES (1797724800, 1797638400, 'customer');
INSERT INTO runcap.periods VALUES (1796860800, 1796774400, 'customer');
INSERT INTO runcap.periods VALUES (1796342400, 1796256000, 'customer');
INSERT INTO runcap.periods VALUES (1797984000, 1797897600, 'customer');
INSERT INTO runcap.periods VALUES (1798070400, 1797984000, 'customer');
INSERT INTO runcap.periods VALUES (1797811200, 1797724800, 'customer');
INSERT INTO runcap.periods VALUES (1796688000, 1796601600, 'customer');
INSERT INTO runcap.periods VALUES (1798416000, 1798329600, 'customer');
INSERT INTO runcap.periods VALUES (1796774400, 1796688000, 'customer');
INSERT INTO runcap.periods VALUES (1798156800, 1798070400, 'customer');
INSERT INTO runcap.periods VALUES (1796515200, 1796428800, 'customer');
INSERT INTO runcap.periods VALUES (1798243200, 1798156800, 'customer');
INSERT INTO runcap.periods VALUES (1797897600, 1797811200, 'customer');
INSERT INTO runcap.periods VALUES (1796256000, 1796169600, 'customer');
INSERT INTO runcap.periods VALUES (1797033600, 1796947200, 'customer');
INSERT INTO runcap.periods VALUES (1797206400, 1797120000, 'customer');
INSERT INTO runcap.periods VALUES (1796947200, 1796860800, 'customer');
INSERT INTO runcap.periods VALUES (1797120000, 1797033600, 'customer');
INSERT INTO runcap.periods VALUES (1796083200, 1795996800, 'customer');
INSERT INTO runcap.periods VALUES (1798329600, 1798243200, 'customer');
INSERT INTO runcap.periods VALUES (1797465600, 1797379200, 'customer');
INSERT INTO runcap.periods VALUES (1796169600, 1796083200, 'customer');
INSERT INTO runcap.periods VALUES (1798588800, 1798502400, 'customer');
INSERT INTO runcap.periods VALUES (1797552000, 1797465600, 'customer');
INSERT INTO runcap.periods VALUES (1797292800, 1797206400, 'customer');
INSERT INTO runcap.periods VALUES (1796428800, 1796342400, 'customer');
INSERT INTO runcap.periods VALUES (1798502400, 1798416000, 'customer');
INSERT INTO runcap.periods VALUES (1797638400, 1797552000, 'customer');
INSERT INTO runcap.periods VALUES (1797379200, 1797292800, 'customer');
INSERT INTO runcap.periods VALUES (1796601600, 1796515200, 'customer');
INSERT INTO runcap.run_labels VALUES (-7060074184122582141, '9a6927ad4c00');
INSERT INTO runcap.run_labels VALUES (-7060074184122582141, '3ac70d10bacd');
INSERT INTO runcap.run_labels VALUES (-5586486606362133161, 'bcc84c27b31c');
INSERT INTO runcap.runcap_format VALUES (2);
INSERT INTO runcap.runs VALUES ('3ac70d10bacd', 'agent', 'fleet', 'paused', 'Wait for the reset', 'bccb177912c82aa519e4d7f79d014e17c42a3415ea1c3986ff54eb14da17de79', 'claude-opus-5-5', '{"user": "ada"}', NULL, '', 0, 1798521590.72305, 1798521590.797367, 1798521590.797367, 'stopped', 'calls', 'limit:day:user=ada', 'The standing limit ''day:user=ada'' was reached. It is a tripwire, so calls are refused until: runcap reset', 0, 'calls', 'limit:day:user=ada', 'The standing limit ''day:user=ada'' was reached. It is a tripwire, so calls are refused until: runcap reset', NULL, 0, 0, 0, 1000000000, 25, NULL, 600, 0.07236029000023336, NULL, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, NULL, NULL, NULL, '1798502400 None 0 3 0', 0, NULL, 1);
INSERT INTO runcap.runs VALUES ('61cfdb3ee167', 'agent', 'fleet', 'stopped', 'Read', '9b9a8d05a7ec353bda84f9c1bb3178c299de3001b5e970508ddc889c487f92ca', 'claude-opus-5-5', '{}', NULL, '', 0, 1798521586.555712, 1798521586.633705, 1798521586.633705, 'stopped', 'steps', 'run', 'The run''s limit of 1 step was reached: 1 step used, and the next call needs 1 step beside the 1 step set aside for a closing answer. To go on, resume with a higher limit: runcap resume 61cfdb3ee167 --steps N', 0, 'steps', 'run', 'The run''s limit of 1 step was reached: 1 step used, and the next call needs 1 step beside the 1 step set aside for a closing answer. To go on, resume with a higher limit: runcap resume 61cfdb3ee167 --steps N', NULL, 0, 0, 0, 1000000000, 1, NULL, 600, 0.07246474000021408, NULL, 384000, 0, 0, 80, 0, 0, 1, 0, 0, 0, 0, 0, NULL, NULL, NULL, '', 0, NULL, 1);
INSERT INTO runcap.runs VALUES ('bcc84c27b31c', 'agent', 'careful', 'waiting', 'Pay', '723afa394daeea97f5db0ca8be09fd8e43e1c22fcc209057b89d2a1fd12114f6', 'claude-opus-5-5', '{"customer": "acme"}', NULL, '', 0, 1798521592.488428, 1798521592.580596, 1798521592.580596, 'waiting', 'approval', NULL, 'It waits for approval of pay (4c9cacccfe). To see the arguments: runcap show bcc84c27b31c. Then: runcap approve bcc84c27b31c 4c9cacccfe, or runcap deny bcc84c27b31c 4c9cacccfe', 0, 'approval', 'run', 'It waits for approval of pay (4c9cacccfe). To see the arguments: runcap show bcc84c27b31c. Then: runcap approve bcc84c27b31c 4c9cacccfe, or runcap deny bcc84c27b31c 4c9cacccfe', NULL, 0, 0, 0, 1000000000, 25, NULL, 600, 0.09063280700001997, NULL, 384000, 0, 0, 80, 0, 0, 1, 0, 0, 0, 0, 0, NULL, NULL, NULL, NULL, 0, NULL, 1);
INSERT INTO runcap.runs VALUES ('9a6927ad4c00', 'cap', '', 'cap', NULL, NULL, NULL, '{"user": "ada"}', NULL, '', 0, 1798521586.640197, 1798521586.953604, 1798521586.953604, 'stopped', 'calls', 'limit:day:user=ada', 'The limit of 3 calls per day for user ''ada'' was reached: 3 calls used, and the next call needs 1 call. It is a tripwire, so calls are refused until: runcap reset', 0, 'calls', 'limit:day:user=ada', 'The limit of 3 calls per day for user ''ada'' was reached: 3 calls used, and the next call needs 1 call. It is a tripwire, so calls are refused until: runcap reset', NULL, 0, 0, 0, NULL, NULL, NULL, NULL, 0.3122870860001967, NULL, 150000, 0, 0, 51, 0, 0, 3, 0, 0, 0, 0, 0, NULL, NULL, NULL, '1798502400 None 0 3 0', 0, NULL, 1);
INSERT INTO runcap.tool_calls VALUES ('61cfdb3ee167', 1, 0, 'toolu_658a38f934f64e3ec5e95816', 'read', '{"page":1}', 1798521586.6042259, 'allow', NULL, 'ok', 1, 0.0003127850000055332, 14, 'Page 1 says 7.', NULL, NULL);
INSERT INTO runcap.tool_calls VALUES ('bcc84c27b31c', 1, 0, 'toolu_b5a93bcd957f3c15ca2f8466', 'pay', '{"cents":5}', 1798521592.5750563, 'allow', NULL, 'started', 0, NULL, 0, NULL, 'pending', NULL);
INSERT INTO runcap.tripwires VALUES ('day:user=ada', 1798521586.935721, 'calls', '9a6927ad4c00', '/tmp/runcap-liql0y4x/runcap.toml', NULL, 3);
INSERT INTO runcap.usage VALUES (1798588800, 1798502400, 'user', 'ada', 150000, 0, 3);
INSERT INTO runcap.usage VALUES (1798588800, 1798502400, 'customer', '', 534000, 0, 4);
INSERT INTO runcap.usage VALUES (1798588800, 1798502400, 'customer', 'acme', 384000, 0, 1);
INSERT INTO runcap.usage VALUES (1798588800, 1798502400, 'user', '', 768000, 0, 2);
ALTER TABLE ONLY runcap.account_changes
    ADD CONSTRAINT account_changes_pkey PRIMARY KEY (label, value, number);
ALTER TABLE ONLY runcap.alerts
    ADD CONSTRAINT alerts_pkey PRIMARY KEY (id);
ALTER TABLE ONLY runcap.breakers
    ADD CONSTRAINT breakers_pkey PRIMARY KEY (name);
ALTER TABLE ONLY runcap.calls
    ADD CONSTRAINT calls_pkey PRIMARY KEY (id);
ALTER TABLE ONLY runcap.chores
    ADD CONSTRAINT chores_pkey PRIMARY KEY (name);
ALTER TABLE ONLY runcap.commits
    ADD CONSTRAINT commits_pkey PRIMARY KEY (link);
ALTER TABLE ONLY runcap.credit_spent
    ADD CONSTRAINT credit_spent_pkey PRIMARY KEY (label, value, "time");
ALTER TABLE ONLY runcap.credits
    ADD CONSTRAINT credits_pkey PRIMARY KEY (label, value);
ALTER TABLE ONLY runcap.deliveries
    ADD CONSTRAINT deliveries_pkey PRIMARY KEY (alert, hook);
ALTER TABLE ONLY runcap.entries
    ADD CONSTRAINT entries_pkey PRIMARY KEY (run, seq);
ALTER TABLE ONLY runcap.gateway_keys
    ADD CONSTRAINT gateway_keys_pkey PRIMARY KEY (hash);
ALTER TABLE ONLY runcap.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY runcap.latches
    ADD CONSTRAINT latches_pkey PRIMARY KEY (name);
ALTER TABLE ONLY runcap.limits
    ADD CONSTRAINT limits_pkey PRIMARY KEY (label, value, per);
ALTER TABLE ONLY runcap.nested_calls
    ADD CONSTRAINT nested_calls_pkey PRIMARY KEY (run, call);
ALTER TABLE ONLY runcap.owners
    ADD CONSTRAINT owners_pkey PRIMARY KEY (id);
ALTER TABLE ONLY runcap.pauses
    ADD CONSTRAINT pauses_pkey PRIMARY KEY (scope, agent);
ALTER TABLE ONLY runcap.periods
    ADD CONSTRAINT periods_pkey PRIMARY KEY (ends, starts, label);
ALTER TABLE ONLY runcap.run_labels
    ADD CONSTRAINT run_labels_pkey PRIMARY KEY (label, run);
ALTER TABLE ONLY runcap.runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY runcap.stored_ids
    ADD CONSTRAINT stored_ids_pkey PRIMARY KEY (hash);
ALTER TABLE ONLY runcap.tool_calls
    ADD CONSTRAINT tool_calls_pkey PRIMARY KEY (run, step, place);
ALTER TABLE ONLY runcap.tripwires
    ADD CONSTRAINT tripwires_pkey PRIMARY KEY (name, source);
ALTER TABLE ONLY runcap.usage
    ADD CONSTRAINT usage_pkey PRIMARY KEY (ends, starts, label, value);
CREATE INDEX alerts_by_time ON runcap.alerts USING btree ("time");
CREATE INDEX alerts_by_topic ON runcap.alerts USING btree (topic, place);
CREATE INDEX calls_by_run ON runcap.calls USING btree (run);
CREATE INDEX calls_by_time ON runcap.calls USING btree ("time");
CREATE INDEX calls_in_flight ON runcap.calls USING btree (owner) WHERE (owner IS NOT NULL);
CREATE UNIQUE INDEX credits_by_key ON runcap.account_changes USING btree (label, value, key) WHERE (key IS NOT NULL);
CREATE INDEX deliveries_due ON runcap.deliveries USING btree (hook, due) WHERE (due IS NOT NULL);
CREATE UNIQUE INDEX jobs_by_key ON runcap.jobs USING btree (key, name);
CREATE INDEX jobs_by_state ON runcap.jobs USING btree (state, submitted, place);
CREATE UNIQUE INDEX runs_by_key ON runcap.runs USING btree (name, key) WHERE (key IS NOT NULL);
CREATE INDEX runs_by_owner ON runcap.runs USING btree (owner) WHERE (owner IS NOT NULL);
CREATE INDEX runs_by_parent ON runcap.runs USING btree (parent) WHERE (parent IS NOT NULL);
CREATE INDEX runs_by_start ON runcap.runs USING btree (started);
CREATE INDEX runs_not_completed ON runcap.runs USING btree (started, status) WHERE (status <> 'completed'::text);
CREATE INDEX runs_not_indexed ON runcap.runs USING btree (id) WHERE (is_indexed = 0);
CREATE INDEX runs_waiting ON runcap.runs USING btree (ended) WHERE (status = 'waiting'::text);
