"""A real Dagster instance, and its processes on loopback.

    with Dagster(tmp_path, "my.module", {"DATABASE_URL": url}) as dagster:
        dagster.start_daemon()
        address = dagster.start_webserver()
        dagster.instance.get_runs()

Import the `start_dagster` fixture for a function that does the first line and cleans up.
"""

import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import dagster as dg
import pytest
import yaml

from tests.support.processes import HOST, _Watchdog, free_port
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


class Dagster:
    """`storage` is the URL of an empty PostgreSQL database. Without it the history is kept in SQLite."""

    def __init__(self, folder, module, env=None, *, storage=None):
        self.home, self.module = Path(folder, "dagster-home"), module
        self.home.mkdir()
        config = yaml.safe_load((ROOT / ("deploy/dagster.yaml" if storage else "dagster.yaml")).read_text())
        config["run_queue"] = {"dequeue_interval_seconds": 1}
        config["nux"] = {"enabled": False}
        if storage:
            config["storage"]["postgres"]["postgres_url"] = storage.replace("://", "+psycopg2://", 1)
        (self.home / "dagster.yaml").write_text(yaml.safe_dump(config))
        path = os.pathsep.join([str(folder), str(ROOT)])
        self.env = {**os.environ, "DAGSTER_HOME": str(self.home), "PYTHONPATH": path, **(env or {})}
        self.env["PATH"] = os.pathsep.join([str(BIN), self.env["PATH"]])
        self.instance = dg.DagsterInstance.from_config(str(self.home))
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, watchdog in self._started:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            watchdog.dismiss()
        self.instance.dispose()

    def start(self, *command, **env):
        """Start a program in a process group of its own. `process.log` is the file of its output."""
        log = self.home / f"{len(self._started)}-{Path(command[0]).name}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                env=self.env | env,
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process.log = log
        self._started.append((process, _Watchdog('kill -s KILL -- "-$1"', process.pid)))
        return process

    def start_job(self, job, config=None, *, run_config=None, tenant=None):
        """Start `dagster job execute`. `config` is the backfill's own block of the run config."""
        file = self.home / f"config-{len(self._started)}.yaml"
        own = {"ops": {f"{job}_backfill": {"config": config}}} if config else {}
        file.write_text(yaml.safe_dump(own | (run_config or {})))
        tags = ["--tags", f'{{"dagster/partition": "{tenant}"}}'] if tenant else []
        return self.start("dagster", "job", "execute", "-m", self.module, "-j", job, "-c", file, *tags)

    def start_daemon(self):
        return self.start("dagster-daemon", "run", "-m", self.module)

    def start_webserver(self):
        """Return the UI's address once it answers."""
        port = free_port()
        process = self.start("dagster-webserver", "-m", self.module, "-h", HOST, "-p", port)
        address, direct = (
            f"http://{HOST}:{port}",
            urllib.request.build_opener(urllib.request.ProxyHandler({})),
        )

        def answers():
            assert process.poll() is None, process.log.read_text()
            with suppress(OSError), direct.open(f"{address}/server_info", timeout=5):
                return True
            return False

        wait_until(answers, timeout=120)
        return address

    def output(self):
        """What every process has written, for the message of a failed assertion."""
        return "\n".join(process.log.read_text()[-6000:] for process, _ in self._started)


def observations(instance, name):
    """The metadata of an asset's observations as plain values, oldest first, each with its `partition`."""
    records = instance.fetch_observations(dg.AssetKey(name), 10_000, ascending=True).records
    return [
        {key: entry.value for key, entry in record.asset_observation.metadata.items()}
        | {"partition": record.partition_key}
        for record in records
    ]


def materializations(instance, name):
    return instance.fetch_materializations(dg.AssetKey(name), 10_000, ascending=True).records


@pytest.fixture
def start_dagster(tmp_path):
    with ExitStack() as running:
        yield lambda *arguments, **options: running.enter_context(Dagster(tmp_path, *arguments, **options))
