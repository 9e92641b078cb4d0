import enum
import hashlib
import json
import traceback
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator

from backfill_dagster.errors import InvalidBackfill, InvalidInput
from backfill_dagster.params import id_lists, load, secret_values, validate
from backfill_dagster.params.fields import describe
from backfill_dagster.params.ids import Ids


class Level(enum.Enum):
    LOW = 1
    HIGH = 2


class Params(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    order_ids: Ids = Field(title="Order IDs", description="One on each line", max_length=50)
    tone: Literal["formal", "friendly"] = "formal"
    level: Level = Level.LOW
    limit: Annotated[int, Field(gt=0, le=99)] | None = None
    ratio: float = 1
    amount: Decimal = Decimal(0)
    notify: bool = False
    day: date | None = None
    since: datetime | None = None
    tags: set[str] = set()
    subject: str = Field("Hi", alias="Subject")
    body: str = Field("", max_length=1000)
    owner: UUID | None = None


class Login(BaseModel):
    token: SecretStr = Field(min_length=12)
    backup: SecretStr | None = None
    builtin: SecretStr = SecretStr("literal-default")
    usual: SecretStr = SecretStr("env:USUAL")

    @field_validator("token")
    @classmethod
    def has_prefix(cls, token):
        if not token.get_secret_value().startswith("sk-"):
            raise ValueError(f"{token.get_secret_value()} has no prefix")
        return token


TYPED = {
    "order_ids": [10, 9],
    "level": Level.HIGH,
    "limit": 5,
    "ratio": 2,
    "amount": Decimal("1.5"),
    "notify": True,
    "day": date(2024, 1, 31),
    "since": datetime(2024, 1, 31, 12, tzinfo=UTC),
    "tags": {"a", "b"},
    "subject": "Grüße",
    "owner": UUID(int=10),
    "tone": "formal",
}
TEXT = {
    "tone": "formal",
    "order_ids": b"id\n9\n10\n9",
    "level": "2",
    "limit": " 5\n",
    "ratio": "2.0",
    "amount": "1.50",
    "notify": "on",
    "day": "2024-01-31",
    "since": "2024-01-31T13:00+01:00",
    "tags": '["b", "a"]',
    "subject": "Grüße".encode(),
    "owner": UUID(int=10).hex.upper(),
}


def problems(model, supplied):
    with pytest.raises(InvalidInput) as caught:
        validate(model, supplied)
    assert all(name in str(caught.value) for name in caught.value.fields)
    return caught.value.fields


@pytest.mark.parametrize("supplied", [TYPED, TEXT])
def test_digests_are_pinned_whatever_the_spelling(supplied):
    essential = (
        '{"amount":"15e-1","day":"2024-01-31","level":2,"limit":5,"notify":true,"order_ids":[9,10],'
        '"owner":"00000000-0000-0000-0000-00000000000a","ratio":2,"since":"2024-01-31T12:00:00+00:00",'
        '"subject":"Gr\\u00fc\\u00dfe","tags":["a","b"]}'
    )
    everything = essential[:-1] + ',"tone":"formal"}'
    parameters = validate(Params, supplied)
    assert parameters.essential_digest == hashlib.sha256(essential.encode()).hexdigest()
    assert parameters.supplied_digest == hashlib.sha256(everything.encode()).hexdigest()


def test_values_survive_storage_and_a_second_validation():
    first = validate(Params, TEXT)
    stored = json.loads(json.dumps(first.values))
    assert list(stored) == list(Params.model_fields)
    assert validate(Params, stored).values == first.values
    params = load(Params, stored | {"dropped": 1})
    assert dict(params) == TYPED | {"order_ids": [9, 10], "body": ""}
    assert id_lists(params) == {"order_ids": [9, 10]}


def test_a_prefilled_launch_and_a_new_default_keep_the_identity():
    class Later(Params):
        added: int = 3

    bare = validate(Params, {"order_ids": 1})
    prefilled = validate(Params, {field.name: field.default for field in describe(Params)} | {"order_ids": 1})
    assert prefilled.essential_digest == bare.essential_digest
    assert prefilled.supplied_digest != bare.supplied_digest
    assert validate(Later, {"order_ids": 1}).supplied_digest == bare.supplied_digest
    assert load(Later, bare.values).added == 3


def test_no_model_takes_no_parameters():
    assert validate(None, None).supplied_digest == hashlib.sha256(b"{}").hexdigest()
    assert (load(None, {}), describe(None), id_lists(None), secret_values(None)) == (None, [], {}, [])
    assert "takes none" in problems(None, {"x": 1})["x"]


def test_every_bad_field_is_named_at_once():
    found = problems(Params, {"order_id": "1", "tone": "rude", "limit": "100"})
    assert set(found) == {"order_id", "order_ids", "tone", "limit"}
    assert "did you mean order_ids?" in found["order_id"]
    assert found["order_ids"] == "is required"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("limit", True),
        ("limit", "1.5"),
        ("ratio", "nan"),
        ("ratio", 2**53 + 1),
        ("day", "0"),
        ("day", datetime(2024, 1, 31, 12)),
        ("since", "20240131"),
        ("subject", 42),
        ("subject", b"\xff"),
        ("subject", "\udcff"),
        ("tags", "[oops"),
    ],
)
def test_nothing_is_coerced_with_a_loss(name, value):
    assert list(problems(Params, {"order_ids": 1, name: value})) == [name]


def test_a_blank_is_left_out_except_for_text_and_ids():
    values = validate(Params, {"order_ids": 1, "limit": "", "tone": "", "subject": ""}).values
    assert (values["limit"], values["tone"], values["subject"]) == (None, "formal", "")
    assert "no ids" in problems(Params, {"order_ids": ""})["order_ids"]


@pytest.mark.parametrize("supplied", [{}, {"cents": "5"}, {"cents": 5, "names": "a+b"}])
def test_a_validator_takes_effect_once(supplied):
    class Scaled(BaseModel):
        cents: int = 5
        names: list[str] = "a+b"
        token: UUID = Field(default_factory=uuid4)
        note: str | None = None

        scale = field_validator("cents")(lambda value: value * 100)
        split = field_validator("names", mode="before")(lambda value: value.split("+"))
        lower = field_validator("note")(lambda value: value.lower())

    parameters = validate(Scaled, supplied)
    params = load(Scaled, parameters.values)
    assert (params.cents, params.names, str(params.token)) == (500, ["a", "b"], parameters.values["token"])
    assert load(Scaled, validate(Scaled, parameters.values).values) == params
    assert parameters.essential_digest == validate(Scaled, {}).essential_digest
    assert parameters.essential_digest != validate(Scaled, {"cents": 500}).essential_digest


def test_a_rule_across_fields_is_reported():
    class Span(BaseModel):
        low: int
        high: int

        @model_validator(mode="after")
        def ordered(self):
            if self.low > self.high:
                raise ValueError("low must not pass high")
            return self

    with pytest.raises(InvalidInput, match="low must not pass high"):
        validate(Span, {"low": 2, "high": 1})


def test_secrets_are_stored_as_references_and_resolved_on_loading(monkeypatch):
    monkeypatch.delenv("TOKEN", raising=False)
    monkeypatch.setenv("USUAL", "usual-secret")
    parameters = validate(Login, {"token": "env:TOKEN"})
    assert parameters.values == {"token": "env:TOKEN", "backup": None, "builtin": None, "usual": "env:USUAL"}
    assert validate(Login, parameters.values).essential_digest == parameters.essential_digest
    assert "literal-default" not in repr(describe(Login))
    with pytest.raises(InvalidInput, match="token: needs the environment variable TOKEN"):
        load(Login, parameters.values)
    monkeypatch.setenv("TOKEN", "sk-0123456789")
    assert secret_values(load(Login, parameters.values)) == [
        "sk-0123456789",
        "literal-default",
        "usual-secret",
    ]


PRIVATE = "hunter2-hunter2"


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: validate(Login, {"token": PRIVATE}),
        lambda: validate(Login, {"token": SecretStr(PRIVATE)}),
        lambda: validate(Login, {"token": "env:TOKEN", "backup": PRIVATE.encode()}),
        lambda: validate(Login, {"tokn": PRIVATE}),
        lambda: load(Login, {"token": "env:TOKEN", "usual": "env:TOKEN"}),
    ],
)
def test_no_error_shows_a_secret(attempt, monkeypatch):
    monkeypatch.setenv("TOKEN", PRIVATE)
    with pytest.raises(InvalidInput) as caught:
        attempt()
    assert PRIVATE not in "".join(traceback.format_exception(caught.value)) + repr(caught.value.fields)


def test_a_nested_secret_is_refused():
    class Nested(BaseModel):
        logins: list[Login] = []

    with pytest.raises(InvalidBackfill, match="logins"):
        describe(Nested)


def test_describes_each_field_for_a_form():
    fields = {field.name: field for field in describe(Params)}
    kinds = "ids choice choice integer number number boolean date datetime json text long_text text"
    assert [field.kind for field in fields.values()] == kinds.split()
    ids = fields["order_ids"]
    assert (ids.label, ids.help, ids.required, ids.max_length) == ("Order IDs", "One on each line", True, 50)
    assert (fields["level"].choices, fields["level"].default) == ((1, 2), 1)
    assert (fields["limit"].minimum, fields["limit"].maximum) == (1, 99)
    assert {field.kind for field in describe(Login)} == {"secret"}
