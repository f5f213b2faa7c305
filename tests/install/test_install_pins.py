"""runcap can be installed beside the versions that applications pin."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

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
