"""A backfill's parameters: their fields, validation, id lists, and the digests that identify a run."""

from backfill_dagster.params.fields import describe
from backfill_dagster.params.validation import Parameters, id_lists, load, secret_values, validate

__all__ = ["Parameters", "describe", "id_lists", "load", "secret_values", "validate"]
