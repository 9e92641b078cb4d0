# A Dagster instance for several machines, with its history in PostgreSQL. Copy it into each $DAGSTER_HOME.
storage:
  postgres:
    postgres_url:
      env: DAGSTER_POSTGRES_URL # must begin with postgresql+psycopg2://

telemetry:
  enabled: false

concurrency:
  runs:
    # Higher than the two limits below together, so that backfill_control always finds a slot.
    max_concurrent_runs: 20
    tag_concurrency_limits:
      - key: backfill/name # runs of the backfills' jobs
        limit: 8
      - key: dagster/backfill # runs over many partitions, launched from an asset's page
        limit: 8

retention:
  sensor:
    purge_after_days:
      skipped: 1
