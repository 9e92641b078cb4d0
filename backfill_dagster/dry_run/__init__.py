"""Try a backfill without changing anything."""
