from uuid import UUID

import pydantic
import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st

from backfill_dagster.errors import InvalidBackfill, InvalidInput
from backfill_dagster.params import load, validate
from backfill_dagster.params.ids import Ids

A, B = UUID("3f2b8c1e-9d4a-4b7e-8a21-0c5d6e7f8a9b"), UUID(int=7)


def read(value, kind=Ids, **limits):
    model = pydantic.create_model("Params", order_ids=(kind, pydantic.Field(**limits)))
    return load(model, validate(model, {"order_ids": value}).values).order_ids


def refusal(value, kind=Ids, **limits):
    with pytest.raises(InvalidInput) as caught:
        read(value, kind, **limits)
    return caught.value.fields["order_ids"]


@pytest.mark.parametrize(
    "value",
    [
        "7,42,1001",
        "7, 42;\t1001 7",
        "\n7\r\n\r\n42\r1001,\n",
        "7,\n42,\n1001",
        "7, 42,\n1001, 7,\n42",
        "\"7\", '42', \u201c1001\u201d",
        "\ufeff7\xa0\n\u200b0042\n1001.0",
        "[7, 42, 1001]",
        "(7, 42, 1001)",
        "```csv\nid,note\n7,a\n42,b\n1001,c\n```",
        "Order IDs:\n7, 42, 1001",
        "Order number\n7\n42\n1001",
        "Refunds for March 2024\n\nid\n7\n42\n1001",
        "Order IDs,,\n,,\nname,orderId,total\nAda,7,1\n,,\nBo,42,2\nCy,1001,3",
        'sep=;\ntotal;ID\n1,50;7\n2,75;42\n"3;0";="1001"',
        "customer_id\tOrder ID\n1\t7\n2\t42\ncustomer_id\tOrder ID\n3\t1001",
        'note , id\n"a, b" , 7\nc , 42\nd , "1001" ',
        "  id  | name\n------+-----\n    7 | a\n   42 | b\n 1001 | c\n(3 rows)\n",
        "+------+\n| id   |\n+------+\n|    7 |\n|   42 |\n| 1001 |\n+------+\n3 rows in set (0.00 sec)",
        b"\xef\xbb\xbfid\r\n7\r\n42\r\n1001",
        [7, " 42 ", 1001, 7],
    ],
)
def test_reads_integers_as_people_give_them(value):
    ids = read(value)
    assert type(ids) is Ids
    assert ids == [7, 42, 1001]


@pytest.mark.parametrize(
    ("value", "expected"),
    [(7, [7]), ([], []), ("101 102 103", [101, 102, 103]), ("1, 234", [1, 234]), ("[1,234]", [1, 234])],
)
def test_reads_small_lists(value, expected):
    assert read(value) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("A1 B2 0042", ["A1", "B2", "0042"]),
        ("alice\nbob\nO'Brien", ["alice", "bob", "O'Brien"]),
        ('"New York", Paris', ["New York", "Paris"]),
        ("id\nemail\n1e5\n100-200", ["email", "1e5", "100-200"]),
        ("Cities\nid,size\nNew York,8", ["New York"]),
        ('["id", "en", "a,b"]', ["id", "en", "a,b"]),
        (["id", "a b"], ["id", "a b"]),
    ],
)
def test_reads_text_ids(value, expected):
    assert read(value, Ids[str]) == expected


def test_reads_uuids_in_any_spelling():
    assert read(f"Reference\n{str(A).upper()}\n{{{B}}}\n{A.hex}", Ids[UUID]) == [A, B]
    assert read([A, str(B)], Ids[UUID]) == [A, B]


def test_an_export_with_a_two_line_note_gives_two_ids_that_work_in_a_query():
    upload = b'\xef\xbb\xbfid,note\r\n0042,"first line\r\n77,second line"\r\n0043,plain'
    assert read(upload) == [42, 43]
    ids = read(upload, Ids[str])
    assert ids == ["0042", "0043"]
    stored = sa.union(sa.select(sa.literal("0042").label("id")), sa.select(sa.literal("43"))).subquery()
    engine = sa.create_engine("sqlite://")
    with engine.connect() as connection:
        assert connection.scalars(sa.select(stored).where(stored.c.id.in_(ids))).all() == ["0042"]
    engine.dispose()


@pytest.mark.parametrize(
    ("kind", "value", "place", "cause"),
    [
        (int, "1\n4.2E+15", "line 2", "spreadsheet"),
        (str, "1\n4.2E+15", "line 2", "spreadsheet"),
        (int, "4.2E+15\n1", "line 1", "spreadsheet"),
        (int, 'id;note\n1;"a\nb"\n4,2E+15;c', "line 4", "spreadsheet"),
        (int, [4.2e15], "entry 1", "rounded"),
        (int, "5\n1,234", "line 2", "thousands"),
        (int, "101,102,103", "line 1", "thousands"),
        (int, "id\n12\u202f345", "line 2", "thousands"),
        (int, "1 234", "line 1", "thousands"),
        (int, "1.000", "line 1", "whole number"),
        (int, "1\n10-20", "line 2", "range"),
        (int, "10 - 20", "line 1", "range"),
        (int, "12O3\n5", "line 1", "whole number"),
        (int, "Order 1001\nand also\n1002", "line 1", "whole number"),
        (int, "1\nN/A\n2", "line 2", "whole number"),
        (int, "1\n2\nid\n3", "line 1", "above the header"),
        (int, "1,5\n2,7", "line 1", "table"),
        (int, "account,quantity\n1,5", "line 2", "table"),
        (int, "customer_id\n1", "line 1", "other ids"),
        (int, "id,order_id\n1,2", "line 1", "could each be"),
        (int, "id,note\n1,234,hello", "line 2", "more columns"),
        (int, "id,note\n1,a\n,b", "line 3", "no id"),
        (int, 'id,note\n1,"open\n2,b', "line 2", "not valid CSV"),
        (int, "9" * 25, "line 1", "too large"),
        (int, [1, True], "entry 2", "whole number"),
        (str, "product\nA1\nB2", "line 1", "header or an id"),
        (str, "Username\nalice\nbob", "line 1", "header or an id"),
        (str, "en\nid\nfr", "line 1", "title or an id"),
        (str, "ACME 1, ACME 2", "line 1", "spaces"),
        (str, '"A1, B2', "line 1", "quote"),
        (str, "id,amount\nA1,5\nTotal,5", "line 3", "sum"),
        (str, [34], "entry 1", "leading zeros"),
        (UUID, f"{str(A)[:-1]}\n{B}", "line 1", "not a UUID"),
    ],
)
def test_refuses_with_the_place_and_the_cause(kind, value, place, cause):
    message = refusal(value, Ids[kind])
    assert message.startswith(f"{place}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (" ", "no ids"),
        (b"id,note\n", "no ids"),
        ("1\n2".encode("utf-16"), "UTF-8"),
        ("1\n2".encode("utf-16-le"), "UTF-8"),
        pytest.param(b"1\n" * 6_000_000, "10 MB", id="large"),
        ({"a": 1}, "list of ids"),
    ],
)
def test_refuses_what_is_no_id_list(value, cause):
    assert cause in refusal(value)


def test_the_ceiling_counts_distinct_ids_and_can_be_raised():
    assert read("1 2 2 1", max_length=2) == [1, 2]
    assert "more than 2 ids" in refusal("1 2 3", Ids | None, max_length=2)
    assert "more than 100,000 ids" in refusal(range(100_001))
    assert len(read(range(100_001), max_length=200_000)) == 100_001


def test_a_model_with_ids_works_as_any_other():
    class Params(pydantic.BaseModel):
        keys: Ids[UUID]

    assert Params(keys=f"key\n{A}").model_dump(mode="json") == {"keys": [str(A)]}
    assert Params.model_json_schema()["properties"]["keys"]["type"] == "array"


def test_other_key_types_are_refused():
    with pytest.raises(InvalidBackfill, match="Ids\\[str\\]"):
        read("1", Ids[float])


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text("01id,;\t\n \"'|[]-.", max_size=20), st.sampled_from([Ids, Ids[str]]))
def test_any_text_is_read_or_refused_by_field(text, kind):
    try:
        ids = read(text, kind)
    except InvalidInput:
        ids = None
    if ids is None:
        assert refusal(text, kind)
    else:
        assert read(list(ids), kind) == ids
