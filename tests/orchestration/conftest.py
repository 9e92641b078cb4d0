"""Jobs run in this process, on SQLite, unless a test needs more."""

import dagster as dg
import pytest
from dagster._core.remote_origin import RegisteredCodeLocationOrigin

from backfill_dagster import DatabaseResource, build_definitions
from backfill_dagster.engine import control
from tests.support.dagster import start_dagster  # noqa: F401
from tests.support.items import ask


class Location:
    """A code location with its instance."""

    def __init__(self, instance, url, classes, **options):
        self.instance, self.url, self.cls = instance, url, classes[0]
        self.defs = build_definitions(classes, database=DatabaseResource(url=url), **options)
        self.name, self.cursor = "ours", None

    def job(self, name=None):
        return self.defs.resolve_job_def(name or self.cls.name)

    def config(self, **config):
        return {"ops": {f"{self.cls.name}_backfill": {"config": config}}}

    def run(self, *, tenant=None, tags=None, **config):
        tags = (tags or {}) | ({"dagster/partition": tenant} if tenant else {})
        return self.execute(self.cls.name, self.config(**config), tags)

    def execute(self, name, run_config, tags=None):
        quiet = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
        return self.job(name).execute_in_process(
            {**run_config, **quiet}, instance=self.instance, tags=tags, raise_on_error=False
        )

    def launch(self, request):
        """Do with a run request what the daemon would."""
        return self.execute(request.job_name, request.run_config, dict(request.tags))

    def evaluate(self, last_tick=1.0):
        """The sensor's result, of which nothing is stored yet."""
        repository = self.defs.get_repository_def()
        context = dg.SensorEvaluationContext(
            None if self.instance.is_ephemeral else self.instance.get_ref(),
            last_tick,
            cursor=self.cursor,
            repository_def=repository,
            instance=self.instance,
            code_location_origin=RegisteredCodeLocationOrigin(self.name),
        )
        return repository.get_sensor_def("backfill_sensor").evaluate_tick(context)

    def tick(self):
        """Store the result as the daemon does: the events, then the cursor."""
        result = self.evaluate()
        for event in result.asset_events:
            self.instance.report_runless_asset_event(event)
        self.cursor = result.cursor
        return result

    def status(self, tenant=None):
        return ask(control.status, self.cls, self.url, tenant=tenant)


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as instance:
        yield instance


@pytest.fixture
def locate(instance, url):
    return lambda *classes, **options: Location(instance, url, classes, **options)


def failure_of(result):
    [event] = result.get_step_failure_events()
    return event.step_key.partition(".")[2], event.step_failure_data.error
