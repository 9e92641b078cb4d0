import pytest

from tests.dry_run.listeners import HOST, Listeners


@pytest.fixture(scope="package")
def at(tmp_path_factory):
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("AWS_EC2_METADATA_DISABLED", "true")
        environment.setenv("no_proxy", HOST)
        with Listeners(tmp_path_factory.mktemp("listeners")) as listeners:
            yield listeners
