"""Real servers, a faulty network and patience, for tests, benchmarks and scripts."""

from tests.support.engines import engine_for

__all__ = ["engine_for"]
