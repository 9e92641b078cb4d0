"""What things are called in Dagster."""

from __future__ import annotations

import dagster as dg

from backfill_dagster.backfill import Backfill
from backfill_dagster.engine.target import has_tenants

CATALOG = "backfill_catalog"
DATABASE = "backfill_database"
LAG_MONITOR = "lag_monitor"
CONTROL_JOB = "backfill_control"
SENSOR = "backfill_sensor"

NAME_TAG = "backfill/name"
ACTOR_TAG = "backfill/actor"
REQUEST_TAG = "backfill/request"
AUTOMATIC_TAG = "backfill/automatic"
ERRAND_TAG = "backfill/errand"  # what the sensor launched the run for
MISFIRES_TAG = "backfill/misfires"  # the runs before it that ended without taking the errand up

PARTITION_TAG = "dagster/partition"
RETRY_NUMBER_TAG = "dagster/retry_number"
WILL_RETRY_TAG = "dagster/will_retry"
RETRIED_BY_TAG = "dagster/auto_retry_run_id"


def graph_name(cls: type[Backfill]) -> str:
    """A job and a graph cannot share a name."""
    return f"{cls.name}_backfill"


def partitions(cls: type[Backfill]) -> dg.DynamicPartitionsDefinition | None:
    return dg.DynamicPartitionsDefinition(name=partitions_name(cls)) if has_tenants(cls) else None


def partitions_name(cls: type[Backfill]) -> str:
    return f"{cls.name}_tenants"
