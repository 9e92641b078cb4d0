"""Real worker processes that stop themselves with a real signal at a chosen point."""

import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from backfill_dagster import BackfillError, run_backfill

ROOT = Path(__file__).parents[2]


def trap(point):
    """Called by test backfills at points of interest. A worker started with this trap signals itself once."""
    if os.environ.get("TRAP_AT") == str(point):
        del os.environ["TRAP_AT"]
        os.kill(os.getpid(), signal.Signals[os.environ["TRAP_SIGNAL"]])


class Worker:
    def __init__(self, cls, url, *, at=None, send="SIGKILL", env=(), **settings):
        command = [sys.executable, "-m", __name__, cls.__module__, cls.__name__, url, json.dumps(settings)]
        variables = os.environ | {"TRAP_AT": str(at), "TRAP_SIGNAL": send} | dict(env)
        self.process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def killed(self):
        assert self.process.wait() == -signal.SIGKILL

    def frozen(self):
        assert os.WIFSTOPPED(os.waitpid(self.process.pid, os.WUNTRACED)[1])

    def wake(self):
        self.process.send_signal(signal.SIGCONT)

    def result(self):
        """The summary as a dict, or `{"refused": message}`."""
        return json.loads(self.process.stdout.read())


def kill_at(point, cls, url, **settings):
    with Worker(cls, url, at=point, **{"lease_seconds": 1} | settings) as worker:
        worker.killed()


if __name__ == "__main__":
    module, name, url, settings = sys.argv[1:]
    try:
        cls = getattr(importlib.import_module(module), name)
        print(run_backfill(cls, url, raise_on_error=False, **json.loads(settings)).model_dump_json())
    except BackfillError as error:
        print(json.dumps({"refused": str(error)}))
