"""What things are called in Dagster."""

from collections.abc import Collection

import dagster as dg

from backfill_dagster.backfill import Backfill
from backfill_dagster.engine.target import has_tenants

CATALOG = "backfill_catalog"
DATABASE = "backfill_database"
LAG_MONITOR = "lag_monitor"
CONTROL_JOB = "backfill_control"
SENSOR = "backfill_sensor"
GRAPH_SUFFIX = "_backfill"
RESERVED = f"is reserved in Dagster, or differs from another backfill's only by `{GRAPH_SUFFIX}`"

NAME_TAG = "backfill/name"
ACTOR_TAG = "backfill/actor"
DATABASE_TAG = "backfill/database"  # a checksum of the address that a schedule launched the run for
REQUEST_TAG = "backfill/request"
AUTOMATIC_TAG = "backfill/automatic"
TERMINAL_TAG = "backfill/terminal"  # the `backfill` command is executing the job
DRY_RUN_TAG = "backfill/dry_run"
STOPPED_TAG = "backfill/stopped"  # why the Dagster run ended as canceled
CANCELED_ITSELF_TAG = "backfill/canceled_itself"  # It holds the run's id, since a re-execution inherits it.
PENDING_TAG = "backfill/errand"  # the key of the pending launch that the sensor made the run for
MISFIRES_TAG = "backfill/misfires"  # the runs before it that ended without taking that launch up


def resources_of(database: str | None) -> tuple[str, str]:
    """The keys of a database's own resource and of its lag monitor."""
    suffix = "" if database is None else f"_{database}"
    return DATABASE + suffix, LAG_MONITOR + suffix


def graph_name(cls: type[Backfill]) -> str:
    """A job and a graph cannot share a name."""
    return cls.name + GRAPH_SUFFIX


def is_reserved(name: str, others: Collection[str]) -> bool:
    """Whether Dagster would refuse a backfill of this name, beside the others."""
    try:
        dg.define_asset_job(name)
        dg.GraphDefinition(name=name)
    except dg.DagsterInvalidDefinitionError:
        return True
    clashes = any(name == other + GRAPH_SUFFIX or other == name + GRAPH_SUFFIX for other in others)
    return clashes or name in {CONTROL_JOB, f"{CONTROL_JOB}__stop"}


def partitions(cls: type[Backfill]) -> dg.DynamicPartitionsDefinition | None:
    return dg.DynamicPartitionsDefinition(name=partitions_name(cls)) if has_tenants(cls) else None


def partitions_name(cls: type[Backfill]) -> str:
    return f"{cls.name}_tenants"
