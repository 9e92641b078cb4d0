"""Worked examples on a demo shop. Fill its tables with `python -m backfills.seed`."""
