# A Dagster instance for one machine, with its history in SQLite. Copy it into $DAGSTER_HOME.
telemetry:
  enabled: false

concurrency:
  runs:
    # Higher than the two limits below together, so that backfill_control always finds a slot.
    max_concurrent_runs: 10
    tag_concurrency_limits:
      - key: backfill/name # runs of the backfills' jobs
        limit: 4
      - key: dagster/backfill # runs over many partitions, launched from an asset's page
        limit: 4

retention:
  sensor:
    purge_after_days:
      skipped: 1
