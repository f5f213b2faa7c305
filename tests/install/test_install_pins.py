"""runcap works beside the versions that applications pin. `make oldest` runs this file too."""

import asyncio
import contextlib
import tomllib
from pathlib import Path

import pytest
from guarded import HAS_OLD_SDKS, create, each_api, items, resolved
from packaging.requirements import Requirement

import runcap

ROOT = Path(__file__).parents[2]


def test_the_oldest_versions_that_ci_tests_are_the_lower_bounds_and_there_are_no_upper_ones():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = {one.name: str(one.specifier) for one in map(Requirement, project["dependencies"])}
    lines = (ROOT / ".ci/oldest.txt").read_text().splitlines()
    oldest = dict(line.split("==") for line in lines if not line.startswith("#"))
    assert {"anthropic", "openai"} <= set(oldest)
    assert {name: allowed[name] for name in oldest} == {
        name: f">={version.removesuffix('.0').removesuffix('.0')}" for name, version in oldest.items()
    }
    assert "<" not in allowed["genai-prices"]


@each_api
@pytest.mark.parametrize("prefix", ["", "async_"])
def test_install_meters_the_installed_sdks_and_they_do_not_retry_a_refusal(fake, monkeypatch, api, prefix):
    async def main():
        client = getattr(fake, prefix + api.partition("-")[0])(max_retries=2)
        monkeypatch.setattr(client, "_calculate_retry_timeout", lambda *_, **__: pytest.fail("It retried."))
        await items(await resolved(create(client, api, stream=True)))
        with runcap.cap(usd=0), pytest.raises(runcap.Stopped):
            await resolved(create(client, api))
        await resolved(client.close())

    run = runcap.install(usd=1)
    asyncio.run(main())
    assert (len(fake.requests), run.usd) == (1, fake.bill)


@pytest.mark.parametrize("sdk", ["anthropic", "openai"])
def test_an_agent_runs_or_names_the_upgrade_that_it_needs(fake, sdk):
    upgrade = pytest.raises(runcap.UsageError, match=f"pip install --upgrade {sdk}")
    with upgrade if HAS_OLD_SDKS else contextlib.nullcontext():
        assert runcap.Agent("model", client=getattr(fake, sdk)()).run("Hello").text == "Done."
