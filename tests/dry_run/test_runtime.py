"""What the interpreter itself does under guard: finalizers, bookkeeping and other interpreters."""

import _thread
import gc
import multiprocessing
import subprocess
import sys
import tempfile
from concurrent import interpreters
from concurrent.futures import InterpreterPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from backfill_dagster.dry_run.interception import Blocked, BlockedCall, intercept


def test_garbage_from_before_the_block_is_cleaned_up_and_not_blamed_on_the_handler():
    cycle = [multiprocessing.get_context("spawn").Lock(), tempfile.NamedTemporaryFile()]  # noqa: SIM115
    cycle.append(cycle)
    path = Path(cycle[1].name)
    del cycle
    with intercept() as escapes:
        gc.collect()
    assert (escapes, path.exists()) == ([], False)


def test_a_handler_may_make_a_multiprocessing_lock_as_progress_bars_do():
    program = """
import multiprocessing
from backfill_dagster.dry_run.interception import intercept
with intercept() as escapes, multiprocessing.RLock():
    pass
print(escapes)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("[]\n", "")


@pytest.mark.parametrize("way", ["exec", "call", "call_in_thread", "pool", "queue"])
def test_no_work_reaches_another_interpreter(way, tmp_path):
    code, inbox = f"open({str(tmp_path / 'leak')!r}, 'w').close()", interpreters.create_queue()
    with closing(interpreters.create()) as other, InterpreterPoolExecutor(1) as pool:
        ways = {
            "exec": lambda: other.exec(code),
            "call": lambda: other.call(exec, code, {}),
            "call_in_thread": lambda: other.call_in_thread(exec, code, {}).join(),
            "pool": lambda: pool.submit(exec, code, {}).result(),
            "queue": lambda: inbox.put(code),
        }
        with intercept() as escapes, pytest.raises(Blocked):
            ways[way]()
        assert escapes == [BlockedCall("subprocess", "another interpreter")]
        assert (list(tmp_path.iterdir()), inbox.empty()) == ([], True)
        ways[way]()
    assert (tmp_path / "leak").exists() or inbox.get_nowait() == code


def test_a_joinable_bare_thread_is_guarded(tmp_path):
    def write():
        with pytest.raises(Blocked):
            (tmp_path / "leak").touch()

    with intercept() as escapes:
        _thread.start_joinable_thread(write).join()
    assert (escapes, list(tmp_path.iterdir())) == ([BlockedCall("file", "write")], [])
