PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 3
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)

# Outside the checkout, because under root the servers run as a user who may be unable to read it.
ifndef BACKFILL_TEST_SERVERS
BACKFILL_TEST_SERVERS := $(shell $(PYTHON) -c 'import tempfile; print(tempfile.gettempdir())')/backfill-servers
endif
export BACKFILL_TEST_SERVERS
export PATH := $(abspath $(VENV))/bin:$(PATH)

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
OLDEST_SQLALCHEMY := $(shell sed -n 's/.*"sqlalchemy>=\([0-9.]*\).*/\1/p' pyproject.toml)
OLDEST := $(VENV)/sqlalchemy-$(OLDEST_SQLALCHEMY)
ROW_TESTS := $(patsubst %,tests/engine/test_%.py,rows lanes reference orm_habits application_writes batches \
	application_session application_libraries preserve)
INSTALL_SERVER = "$(CONDA)" create --yes --quiet --override-channels --channel conda-forge --prefix

.PHONY: help install servers demo dev test oldest e2e lint bench soak

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9]+:.*## / { printf "make %-8s %s\n", $$1, $$2 }' Makefile

install: $(INSTALLED) ## Build the virtual environment

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[all,dev]'
	touch $@

servers: ## Install PostgreSQL and MySQL for the tests, from conda-forge
ifeq ($(CONDA),)
	@echo "No micromamba, mamba or conda on PATH, so no database server was installed."
else
	@test -x "$$BACKFILL_TEST_SERVERS/postgresql/bin/postgres" || \
		$(INSTALL_SERVER) "$$BACKFILL_TEST_SERVERS/postgresql" 'postgresql=18'
	@test -x "$$BACKFILL_TEST_SERVERS/mysql/bin/mysqld" || \
		$(INSTALL_SERVER) "$$BACKFILL_TEST_SERVERS/mysql" 'mysql-server=8.4' 'mysql-client=8.4'
endif

demo: install ## Seed the demo database and run a backfill on it
	$(BIN)/python -m backfills.seed
	$(BIN)/backfill run user_slugs

dev: install ## Seed the demo database and open the Dagster UI, with its history kept in .dagster
	test -n "$$DATABASE_URL" || $(BIN)/python -m backfills.seed
	mkdir -p .dagster
	cp dagster.yaml .dagster/
	DAGSTER_HOME="$(CURDIR)/.dagster" $(BIN)/dagster dev --workspace workspace.yaml

test: install servers ## Run the tests on SQLite, PostgreSQL and MySQL
	$(BIN)/pytest -m 'not e2e' -n $(WORKERS) --dist worksteal $(ARGS)

oldest: install servers ## Run the tests of rows on the oldest SQLAlchemy that is allowed
	test -d $(OLDEST) || $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps \
		--target $(OLDEST) sqlalchemy==$(OLDEST_SQLALCHEMY)
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/pytest -n $(WORKERS) --dist worksteal $(ROW_TESTS) $(ARGS)

e2e: install servers ## Run the end-to-end tests, which need redis-server and chromium on PATH
	$(BIN)/pytest -m e2e $(ARGS)

lint: install ## Check style, types and layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install servers ## Measure speed
	$(BIN)/python -m benchmarks $(ARGS)

soak: install servers ## Run backfills under a long mix of faults
	$(BIN)/python -m tests.soak $(ARGS)
