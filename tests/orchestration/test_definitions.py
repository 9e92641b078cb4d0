"""What loads, what is refused while loading, and what the Launchpad is given."""

import datetime
import runpy
import sys
from decimal import Decimal
from pathlib import Path
from typing import Literal

import dagster as dg
import pydantic
import pytest
import sqlalchemy as sa

from backfill_dagster import (
    DatabaseResource,
    Ids,
    LagMonitor,
    Refused,
    build_definitions,
    run_backfill,
    run_request,
)
from backfill_dagster.orchestration import compat
from backfill_dagster.orchestration.catalog import catalog_of, load_catalog
from backfill_dagster.orchestration.config import launchpad_schema
from backfill_dagster.orchestration.execute import execute_job
from backfill_dagster.settings import GUARD_SETTINGS, LaunchSettings
from backfill_dagster.spec import LaunchSpec
from tests.orchestration.conftest import failure_of
from tests.support.items import BumpRows

NOWHERE = DatabaseResource(url=dg.EnvVar("NOT_SET_ANYWHERE"))


def variant(**attributes):
    return type("Variant", (BumpRows,), attributes)


class Typed(BumpRows):
    seen = None

    class Params(pydantic.BaseModel):
        ids: Ids
        tone: Literal["formal", "friendly"] = "formal"
        level: Literal[1, 2] = 1
        share: float = 1
        price: Decimal = Decimal("0.10")
        day: datetime.date | None = None
        extra: dict[str, int] = {}
        token: pydantic.SecretStr | None = None

    def before_run(self):
        Typed.seen = self.params


def test_loading_opens_no_database():
    class Tenanted(BumpRows):
        name, recurring, cron, after = "tenanted", True, "0 3 * * *", [BumpRows]

        def tenants(self):
            raise AssertionError("asked while loading")

    defs = build_definitions([BumpRows, Tenanted], database=NOWHERE)
    dg.Definitions.validate_loadable(defs)
    assert defs.resolve_asset_graph().get(dg.AssetKey("tenanted")).parent_keys == {dg.AssetKey("bump")}
    assert defs.resolve_sensor_def("backfill_sensor").default_status is dg.DefaultSensorStatus.RUNNING


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        ([BumpRows, variant()], {}, "both named 'bump'"),
        (BumpRows, {}, "a list of backfill classes"),
        ([variant(name="config")], {}, "reserved"),
        ([variant(name="class")], {}, "reserved"),
        ([variant(name="backfill_control")], {}, "reserved"),
        ([BumpRows, variant(name="bump_backfill")], {}, "reserved"),
        ([variant(recurring=True, cron="61 * * * *")], {}, "five fields"),
        ([variant(recurring=True, cron="0 3 * * *", cron_timezone="Mars/Base")], {}, "Mars/Base"),
        ([variant(recurring=True, cron="0 3 * * *", Params=Typed.Params)], {}, "ids needs a default"),
        ([variant(after=BumpRows)], {}, "list of classes"),
        ([BumpRows], {"batch_sise": 5}, "Did you mean 'batch_size'"),
        ([BumpRows], {"dry_run": True}, "no such setting"),
        ([BumpRows], {"freeze_windows": [{"start": "1:00", "end": "02:00", "timezone": "X"}]}, "freeze"),
        ([BumpRows], {"resources": {"lag_monitor": 1}}, "is taken"),
        ([BumpRows], {"notify": ["nonsense"]}, "address 1 of `notify`"),
    ],
)
def test_nonsense_is_refused_while_loading(classes, options, message):
    with pytest.raises(Refused, match=message):
        build_definitions(classes, database=NOWHERE, **options)


@pytest.mark.parametrize(
    ("fields", "message"), [({"lag_soft": 50}, "above lag_hard"), ({"lag_sotf": 1}, "mean 'lag_soft'")]
)
def test_a_nonsense_monitor_is_refused(fields, message):
    with pytest.raises(Refused, match=message):
        LagMonitor(**fields)


def test_a_monitor_reads_the_environment_in_a_job_and_in_run_backfill(locate, table, url, monkeypatch):
    readings = []

    class Own(LagMonitor):
        source: str

        def lag_seconds(self):
            readings.append((self.source, self.replica_urls, self.lag_soft, super().lag_seconds()))

    table.fill(3)
    for name, value in {"SOURCE": "graphite", "REPLICA": url, "SOFT": "2.5"}.items():
        monkeypatch.setenv(name, value)
    monitor = Own(source=dg.EnvVar("SOURCE"), replica_urls=[dg.EnvVar("REPLICA")], lag_soft=dg.EnvVar("SOFT"))
    assert locate(BumpRows, lag_monitor=monitor).run().success
    assert readings.pop() == ("graphite", [url], 2.5, 0)
    readings.clear()
    run_backfill(BumpRows, url, lag_monitor=monitor, fresh=True)
    assert readings.pop() == ("graphite", [url], 2.5, 0)


def test_a_package_is_searched(tmp_path, monkeypatch):
    package = tmp_path / "found"
    (package / "deep").mkdir(parents=True)
    for path, text in {
        "__init__.py": "",
        "deep/__init__.py": "",
        "deep/one.py": "from tests.support.items import BumpRows\nclass One(BumpRows): name = 'one'",
        "definitions.py": "import found, backfill_dagster as b\n"
        "defs = b.build_definitions(found, database=b.DatabaseResource(url='sqlite://'))",
    }.items():
        (package / path).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    catalog = load_catalog("found.definitions")
    assert list(catalog.backfills) == ["one"]
    with pytest.raises(Refused, match="Did you mean 'one'"):
        catalog.get("onne")


def test_a_missing_variable_is_named():
    catalog = catalog_of(build_definitions([BumpRows], database=NOWHERE))
    with pytest.raises(Refused, match="NOT_SET_ANYWHERE is not set"), catalog.deployment():
        pass


def test_the_launchpad_is_described_and_prefilled():
    schema = launchpad_schema(variant(batch_size=7, tries=lambda self: 9), {"batch_size": 5, "sleep_ms": 3})
    assert set(LaunchSettings.model_fields) - set(schema) == GUARD_SETTINGS
    assert all(field.description for field in schema.values())
    assert (schema["batch_size"].default_value, schema["sleep_ms"].default_value) == (7, 3)
    assert not schema["tries"].default_provided


def test_prefilled_values_mask_no_method_and_change_no_identity(locate, table, url):
    class Computed(Typed):
        def batch_size(self):
            return 2

    table.fill(6)
    first = run_backfill(Computed, url, params={"ids": "1,2"}, max_batches=1)
    location = locate(Computed)
    fields = launchpad_schema(Computed, {})
    prefilled = {name: field.default_value for name, field in fields.items() if field.default_provided}
    prefilled["params"] = {**prefilled["params"], "ids": ["2", "1"]}
    assert prefilled["params"]["tone"] == "formal"
    assert location.run(**prefilled | {"max_batches": 1}).success
    prefilled["params"]["ids"] = fields["params"].default_value["ids"]
    assert location.run(**prefilled | {"resume": True}).success
    assert (location.status().run_id, location.status().batches) == (first.run_id, 3)


def test_every_kind_of_parameter_survives_the_run_config(locate, table, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    table.fill(1)
    given = {"ids": b"id\n1\n2\n", "level": "2", "share": "0.5", "price": "1.10000000000000000001"}
    given |= {"day": "2024-01-31", "extra": '{"a": 1}', "token": "env:TOKEN", "tone": "friendly"}
    assert execute_job(catalog_of(locate(Typed).defs), "bump", LaunchSpec(given)).done
    assert dict(Typed.seen) == {
        "ids": Typed.seen.ids,
        "tone": "friendly",
        "level": 2,
        "share": 0.5,
        "price": Decimal("1.10000000000000000001"),
        "day": datetime.date(2024, 1, 31),
        "extra": {"a": 1},
        "token": pydantic.SecretStr("hunter2"),
    }
    assert list(Typed.seen.ids) == [1, 2]


def test_a_literal_secret_never_reaches_a_run(locate):
    location = locate(Typed)
    with pytest.raises(dg.DagsterInvalidConfigError):
        location.run(params={"ids": [1], "token": "hunter2"})
    with pytest.raises(Refused, match="is a secret"):
        run_request(Typed, params={"ids": [1], "token": "hunter2"})
    assert location.instance.get_runs() == []


def test_a_missing_parameter_is_refused_by_name(locate, table):
    step, error = failure_of(locate(Typed).run())
    assert step == "plan"
    assert "ids: is required" in error.message


def test_resources_merged_in_later_reach_the_backfill(locate, table):
    class Amount(dg.ConfigurableResource):
        value: int

    class Adding(BumpRows):
        required_resource_keys = {"amount"}

        def tenants(self):
            return [f"t{self.resources.amount.value}"]

        def process(self, row):
            return {"n": self.resources.amount.value}

    table.fill(2)
    location = locate(Adding)
    location.defs = dg.Definitions.merge(location.defs, dg.Definitions(resources={"amount": Amount(value=7)}))
    location.tick()
    assert location.instance.get_dynamic_partitions("bump_tenants") == ["t7"]
    assert execute_job(catalog_of(location.defs), "bump", LaunchSpec(), tenant="t7").done
    assert table.execute(sa.text("SELECT n FROM items")) == [(7,), (7,)]


def test_a_literal_password_stays_out_of_what_dagster_stores(instance, sqlite_url, table):
    url = "postgresql://app:hunter2@127.0.0.1/shop"
    monitor = LagMonitor(replica_urls=[url], enabled=False)
    stored = build_definitions([BumpRows], database=DatabaseResource(url=url), lag_monitor=monitor)
    assert "hunter2" not in dg.serialize_value(stored.resolve_job_def("bump").get_job_snapshot())

    table.fill(1)
    defs = build_definitions([BumpRows], database=DatabaseResource(url=sqlite_url), lag_monitor=monitor)
    assert defs.resolve_job_def("bump").execute_in_process(instance=instance).success


@pytest.mark.parametrize(
    ("owner", "name"),
    [("RepositoryDefinition", "get_top_level_resources"), ("ExecutorDefinition", "executor_creation_fn")],
)
def test_a_dagster_that_lacks_a_needed_name_is_refused_at_import(owner, name, monkeypatch):
    monkeypatch.delattr(getattr(dg, owner), name)
    with pytest.raises(Refused, match=rf"lacks {owner}\.{name}.*Install"):
        runpy.run_path(compat.__file__)


def test_only_the_compatibility_module_names_dagsters_private_modules():
    package = Path(compat.__file__).parents[1]
    assert [path.name for path in package.rglob("*.py") if "dagster._" in path.read_text()] == ["compat.py"]
