from types import SimpleNamespace

import pydantic
import pytest
import sqlalchemy as sa

from backfill_dagster import run_backfill
from backfill_dagster.doctor import examine
from backfill_dagster.engine.target import Deployment
from tests.dry_run.helpers import backfill, bump, dump
from tests.support.items import BumpRows
from tests.support.waiting import wait_until

on_servers = pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)


def findings(classes, url, **options):
    deployment = Deployment(url, **options)
    with deployment.databases:
        return {finding.subject: finding for finding in examine(classes, deployment)}


def levels(found):
    return {subject: finding.level for subject, finding in found.items()}


def test_each_backfill_and_the_state_get_a_verdict(url, engine, table):
    class Params(pydantic.BaseModel):
        day: int

    table.fill(3)
    classes = [
        BumpRows,
        backfill(bump, name="nullable", key=("slug",)),
        backfill(bump, name="unindexed", key=("n",)),
        backfill(bump, name="needy", Params=Params),
    ]
    expected = {"database": "ok", "bump": "ok", "replica lag": "ok", "nullable": "problem"}
    expected |= {"unindexed": "warning", "needy": "warning"}
    for state in ("warning", "ok"):
        before = dump(engine)
        assert levels(findings(classes, url)) == expected | {"state tables": state}
        assert dump(engine) == before
        run_backfill(BumpRows, url)


def test_a_missing_database_is_a_finding(tmp_path):
    assert levels(findings([BumpRows], f"sqlite:///{tmp_path}/none.db")) == {"database": "problem"}


@on_servers
def test_a_role_that_may_only_read_is_told(url, server, table):
    run_backfill(BumpRows, url)
    owner = sa.make_url(url)
    role = f"r_{owner.database}"
    if table.engine.name == "mysql":
        server.execute(
            f"CREATE USER {role} IDENTIFIED BY 'pw'", f"GRANT SELECT ON {owner.database}.* TO {role}"
        )
    else:
        server.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'pw' IN ROLE pg_read_all_data")
    found = levels(
        findings([BumpRows], sa.make_url(server.direct_url(url)).set(username=role, password="pw"))
    )
    assert (found["database"], found["state tables"]) == ("ok", "problem")
    assert found["bump"] == (
        "ok" if getattr(server, "is_mariadb", False) else "problem"
    )  # it lets readers lock


@on_servers
def test_each_replica_gives_its_reading(url, server, table):
    replica = server.replica()

    def reading():
        return findings(
            [], url, lag_monitor=SimpleNamespace(replica_urls=[replica.url(url)], lag_seconds=lambda: None)
        )["replica lag"]

    wait_until(lambda: "s of lag" in reading().message)
    replica.pause_replay()
    table.fill(1)
    assert "behind, or has stopped" in reading().message
    replica.stop(crash=True)
    assert reading().level == "problem"
