"""What only a real process shows: signals, terminals and file descriptors."""

import json
import os
import pty
import signal
from contextlib import suppress

import pytest

from tests.support.waiting import wait_until

SLOWLY = ["--batch-size", "1", "--sleep-ms", "100"]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, "ctrl_c"), (signal.SIGTERM, "sigterm")])
def test_a_signal_finishes_the_batch_and_launches_no_further_tenant(spawn, table, number, code):
    table.fill(1000, name=lambda n: "acme" if n < 1000 else "zeta")
    process = spawn("run", "by_name", "--all-tenants", "--json", *SLOWLY)
    wait_until(lambda: sum(table.column()))
    process.send_signal(number)
    stdout, stderr = process.communicate()
    acme, zeta = json.loads(stdout)
    assert (process.returncode, acme["stop_code"], acme["processed"]) == (1, code, sum(table.column()))
    assert "Not launched" in zeta["problem"]
    assert b"Traceback" not in stderr


def test_stdout_holds_only_the_json_whatever_the_handler_prints(spawn, table):
    table.fill(1, name="noisy")
    stdout, stderr = spawn("run", "bump", "--json").communicate()
    assert json.loads(stdout)["done"]
    assert b"from Python" in stderr
    assert b"from a child" in stderr


def on_a_terminal(spawn, *arguments, typed):
    ours, theirs = pty.openpty()
    process = spawn(*arguments, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    os.write(ours, typed)
    screen = b""
    with suppress(OSError):  # how Linux says that the other end has closed
        while chunk := os.read(ours, 65536):
            screen += chunk
    os.close(ours)
    return process.wait(), screen.decode()


def test_a_terminal_must_confirm_production_even_with_force(spawn, table):
    table.fill(1)
    code, screen = on_a_terminal(spawn, "run", "bump", "--force", typed=b"\n")
    assert "is marked as production" in screen
    assert (code, table.column()) == (1, [0])


def test_a_confirmed_run_shows_a_bar_under_the_throttles_sentences(spawn, table, monkeypatch):
    monkeypatch.setenv("SCRIPTED_LAG", "6")
    table.fill(6)
    code, screen = on_a_terminal(spawn, "run", "bump", *SLOWLY, typed=b"y\n")
    assert (code, table.column()) == (0, [1] * 6)
    assert screen.index("6.0 s") < screen.rindex("rows/s  ETA")
    assert "bump is done" in screen
