import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from click.testing import CliRunner

from backfill_dagster.cli import main

ROOT = Path(__file__).parents[2]
MODULE = "tests.cli.definitions"
PROGRAM = [sys.executable, "-m", "backfill_dagster.cli"]


class Cli:
    """Runs `backfill` in this process, and checks its exit code."""

    def __init__(self, *prefix):
        self.prefix = prefix

    def __call__(self, *arguments, code=0, stdin=None):
        result = CliRunner().invoke(main, [*self.prefix, *map(str, arguments)], stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        assert "Traceback" not in result.output
        return result

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for variable in ("DAGSTER_HOME", "DATABASE_URL"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def url(request, new_database):
    """SQLite, unless a test asks for more: the commands hold no SQL of their own."""
    return new_database(getattr(request, "param", "sqlite"))


every_database = pytest.mark.parametrize("url", ["sqlite", "postgresql", "mysql"], indirect=True)


@pytest.fixture
def cli(url, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", url)
    return Cli("-m", MODULE)


@pytest.fixture
def spawn(cli):
    """Starts `backfill` as a real process, which ends with the test."""
    with ExitStack() as processes:

        def start(*arguments, **streams):
            streams = {
                "stdin": subprocess.DEVNULL,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.PIPE,
            } | streams
            environment = os.environ | {"TERM": "xterm", "COLUMNS": "110"}
            command = [*PROGRAM, "-m", MODULE, *arguments]
            process = processes.enter_context(subprocess.Popen(command, cwd=ROOT, env=environment, **streams))
            processes.callback(process.kill)
            return process

        yield start
