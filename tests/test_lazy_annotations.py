"""Python evaluates annotations late, so they may name what comes later or is only imported for checking."""

from typing import TYPE_CHECKING

import pydantic
import pytest

from backfill_dagster import DatabaseResource, build_definitions, run_backfill
from backfill_dagster.errors import InvalidBackfill
from backfill_dagster.params import describe
from tests.support.items import BumpRows

if TYPE_CHECKING:
    from decimal import Decimal

    from sqlalchemy import Row


class Early(BumpRows):
    limit_of: Decimal

    class Params(pydantic.BaseModel):
        step: Step = 1
        token: Token | None = None

    def process(self, row: Row) -> dict[str, Decimal]:
        return {"n": self.params.step}


class Nested(pydantic.BaseModel):
    login: Login


class Login(pydantic.BaseModel):
    token: Token


Step = pydantic.PositiveInt
Token = pydantic.SecretStr


def test_parameters_may_name_types_that_come_later():
    assert [field.kind for field in describe(Early.Params)] == ["integer", "secret"]


def test_a_class_with_annotations_that_cannot_be_evaluated_loads_and_runs(url, table):
    table.fill(2)
    assert build_definitions([Early], database=DatabaseResource(url=url)).resolve_job_def(Early.name)
    assert run_backfill(Early, url, params={"step": "3"}).done
    assert table.column() == [3, 3]


def test_a_secret_behind_a_later_name_is_still_found():
    with pytest.raises(InvalidBackfill, match="login would store a secret"):
        describe(Nested)


def test_a_parameter_whose_type_is_never_imported_is_named():
    class Params(pydantic.BaseModel):
        price: Decimal

    with pytest.raises(InvalidBackfill, match="`Decimal`"):
        describe(Params)
