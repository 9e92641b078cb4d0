"""Processes and folders that end with this process, even when it is killed."""

import os
import pwd
import random
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

HOST = "127.0.0.1"


def free_port():
    """Return a loopback port below the ephemeral range, so that no client takes it during a restart."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port


def _unprivileged():
    """Return the `Popen` options that drop root, as which database servers refuse to run."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class _Watchdog:
    """Runs a shell command if this process ends first, which it sees as the end of a pipe."""

    def __init__(self, command, *arguments):
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", f"read -r _ || {{ {command}; }}", "watchdog", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def dismiss(self):
        self._shell.communicate(b"\n")


class Workspace:
    """A private temporary folder, and the programs that run in it without privileges."""

    def __init__(self, name):
        self.path = Path(tempfile.mkdtemp(prefix=f"backfill-{name}-"))
        # The pause lets the server die before its files go.
        self._watchdog = _Watchdog('sleep 2; rm -rf "$1"', self.path)
        if account := _unprivileged():
            os.chown(self.path, account["user"], account["group"])

    def write(self, name, text):
        path = self.path / name
        path.write_text(text)
        path.chmod(0o644)
        return path

    def run(self, *command, stdin=None):
        """Run a program to its end and return its output."""
        result = subprocess.run(
            command, input=stdin, capture_output=True, check=False, cwd=self.path, **_unprivileged()
        )
        if result.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{(result.stderr or result.stdout).decode()}")
        return result.stdout

    def remove(self):
        shutil.rmtree(self.path)
        self._watchdog.dismiss()


class Daemon:
    """A running server. `kill_signal` must end it and its children at once."""

    def __init__(self, workspace, command, *, stop_signal, kill_signal):
        self.log = workspace.path / f"{Path(command[0]).name}.log"
        self._stop_signal = stop_signal
        self._kill_signal = kill_signal
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=workspace.path,
                start_new_session=True,
                **_unprivileged(),
            )
        self._watchdog = _Watchdog('kill -s "$1" "$2"', kill_signal.name[3:], self._process.pid)

    def require_running(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"{self._process.args[0]} exited:\n{self.log.read_text()[-4000:]}")

    def stop(self, *, crash=False):
        self._process.send_signal(self._kill_signal if crash else self._stop_signal)
        self._process.wait()
        self._watchdog.dismiss()
