"""The Dagster code location. Every backfill in this package becomes an asset and a job."""

import os

import dagster as dg

import backfills
from backfill_dagster import DatabaseResource, build_definitions
from backfills.mailer import Mailer
from backfills.schema import DEFAULT_URL

# An EnvVar, so that Dagster shows and stores the variable's name and never the password.
url = dg.EnvVar("DATABASE_URL") if os.environ.get("DATABASE_URL") else DEFAULT_URL

defs = build_definitions(
    backfills,
    database=DatabaseResource(url=url),
    resources={"mailer": Mailer(server=os.environ.get("DEMO_SMTP_SERVER"))},
)
