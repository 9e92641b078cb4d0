"""The `backfill_*` tables. `store.py` is the way in, and nothing outside this package names a table."""
