"""Small applications on other libraries. Each has `prepare`, `reference_loop` and a backfill named `Job`."""

ROWS, FAILING = 40, (7, 23)
