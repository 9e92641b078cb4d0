"""The `backfill_*` tables. Nothing outside this package writes to them."""
