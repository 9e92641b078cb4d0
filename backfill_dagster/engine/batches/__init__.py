"""One batch, and the handler for each kind of backfill."""
