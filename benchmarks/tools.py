"""The product against the tools that a user would otherwise pick. Each is skipped unless it is on PATH."""

import os
import shutil
import statistics
import subprocess
from collections.abc import Iterator

import sqlalchemy as sa

from benchmarks import jobs
from benchmarks.data import Bench, users
from benchmarks.timing import Job, product, rate, timed

ROWS = 500_000
SET = "slug = lower(replace(name, ' ', '-')), n = n + 1"


def command(*words: str) -> Job:
    return lambda _url: subprocess.run(words, check=True, capture_output=True, env=os.environ)


def tools(bench: Bench, repeats: int) -> Iterator[str]:
    url = sa.make_url(bench.url)
    login = ["-H", str(url.host), "-P", str(url.port), "-U", str(url.username), "-p", url.password or ""]
    batch = [*login, "-d", str(url.database), "-t", "users", "-w", "slug IS NULL", "-s", SET, "-n"]
    source = f"h={url.host},P={url.port},u={url.username},p={url.password or ''},D={url.database},t=users"
    archive = ["--source", source, "--where", "slug IS NULL", "--purge", "--bulk-delete", "--limit", "1000"]
    archive += ["--commit-each", "--no-check-charset", "--no-safe-auto-increment", "--no-version-check"]
    # Their defaults write 50 rows at a time, so they are also given a fairer size.
    larger = ["-rbz", "10000", "-wbz", "10000"]
    rivals = {
        "postgresql": [
            ("pg_batch", "", batch, jobs.Batches),
            ("pg_batch", " (10,000)", batch + larger, jobs.Batches),
        ],
        "mysql": [
            ("mysql_batch", "", batch, jobs.Batches),
            ("mysql_batch", " (10,000)", batch + larger, jobs.Batches),
            ("pt-archiver", "", archive, jobs.Purge),
        ],
    }
    for program, note, words, ours in rivals.get(bench.name, []):
        if not shutil.which(program):
            yield f"{program}: not installed"
            continue
        rates: list[list[float]] = [[], []]
        for _ in range(repeats):
            for job, found in zip([command(program, *words), product(ours)], rates, strict=True):
                bench.fill_users(ROWS)
                found.append(ROWS / timed(job, bench.url).seconds)
                bench.expect_changed(0 if ours is jobs.Purge else ROWS)
                if ours is jobs.Purge and bench.execute(sa.select(sa.func.count()).select_from(users)):
                    raise AssertionError("rows are left")
        ratio = statistics.median(rates[1]) / statistics.median(rates[0])
        yield f"{program}{note}: {rate(rates[0])}; ours {rate(rates[1])} = {ratio:.2f}x"
