#!/bin/sh
# Tests the framework examples, in an environment of their own. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
venv=.venv-examples
[ -x $venv/bin/python ] || "${PYTHON:-python3}" -m venv $venv
$venv/bin/python -m pip install --quiet --disable-pip-version-check \
    --editable . --requirement examples/requirements.txt pytest pytest-timeout
exec $venv/bin/python -m pytest examples/test_frameworks.py "$@"
