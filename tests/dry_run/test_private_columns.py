"""A report shows that a private column changed, and never its values."""

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import BatchBackfill, EffectBackfill, Refused, RowBackfill, run_backfill
from tests.dry_run.test_doctor import findings
from tests.support.items import backfill


class Reversed(sa.TypeDecorator):
    impl, cache_ok = sa.String(80), True


class EncryptedText(Reversed):
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value and value[::-1]

    process_result_value = process_bind_param


class Base(orm.DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"

    id = orm.mapped_column(sa.Integer, primary_key=True, autoincrement=False)
    password_hash = orm.mapped_column(sa.String(80))
    api_token = orm.mapped_column(sa.String(80), unique=True, nullable=False)
    iban = orm.mapped_column(EncryptedText)
    email = orm.mapped_column("mail", sa.String(80))
    options = orm.mapped_column(sa.JSON)
    phone = orm.mapped_column(sa.String(80), default="hush-phone")
    phone_encrypted = orm.mapped_column(sa.String(80))
    shipping = orm.mapped_column(sa.String(80))


TEXTS = ["password_hash", "api_token", "iban", "email"]


@pytest.fixture(autouse=True)
def _accounts(engine):
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session, session.begin():
        for i in (1, 2):
            texts = {name: f"hush-{name}-{i}" for name in TEXTS}
            session.add(Account(id=i, options={"smtp": {"apiKey": "hush-key"}}, shipping="post", **texts))


def test_private_values_are_in_no_part_of_a_report(url):
    def process(_, account):
        if account.id == 2:
            raise ValueError(f"cannot read {account.api_token}")
        account.shipping = f"by {account.email}"
        account.options = {"smtp": {"apiKey": "hush-new"}}
        for name in TEXTS:
            setattr(account, name, "hush-new")

    cls = backfill(sa.select(Account), process, private_columns=("email",))
    report = run_backfill(cls, url, dry_run=True).dry_run

    changed, failed = sorted(report.samples, key=lambda sample: sample.key)
    hidden = dict.fromkeys(["password_hash", "api_token", "iban", "mail", "options"], "(private)")
    assert {change.column: change.after for change in changed.changes} == hidden | {"shipping": "'by ***'"}
    assert "cannot read ***" in failed.error
    assert "hush" not in report.model_dump_json() + report.markdown() + report.text()


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_private_key_is_not_shown(url):
    cls = backfill(sa.select(Account.__table__), lambda *_: {"shipping": "air"}, private_columns=("id",))
    assert {sample.key for sample in run_backfill(cls, url, dry_run=True).dry_run.samples} == {"(private)"}


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(("named", "message"), [(("emial",), "no column of accounts"), ("email", "a tuple")])
def test_a_mistake_in_private_columns_is_refused(url, named, message):
    cls = backfill(sa.select(Account), lambda *_: None, private_columns=named)
    with pytest.raises(Refused, match=message):
        run_backfill(cls, url, dry_run=True)
    with pytest.raises(Refused, match=message):
        run_backfill(cls, url)
    assert message in findings([cls], url)["test"].message


def test_the_plain_text_of_an_encrypted_value_is_not_shown(url, engine):
    def process(_, account):
        if account.id == 2:
            raise ValueError(f"cannot read {account.iban}")
        account.iban, account.shipping = account.shipping, None
        account.phone_encrypted, account.phone = "x", None

    with engine.begin() as connection:
        connection.execute(sa.update(Account).values(shipping="hush-address"))
    report = run_backfill(backfill(sa.select(Account), process), url, dry_run=True).dry_run
    assert "cannot read ***" in report.text()
    assert "hush" not in report.model_dump_json()


def test_an_error_of_a_row_that_was_only_timed_quotes_nothing_private(url):
    def process_batch(self, batch):
        int(self.session.get(Account, batch.keys[0]).api_token)

    cls = backfill(sa.select(Account), process_batch, BatchBackfill)
    report = run_backfill(cls, url, dry_run=True, samples=0).dry_run
    assert "base 10: '***'" in report.text()
    assert "hush" not in report.model_dump_json()


@pytest.mark.parametrize("selected", [Account, Account.__table__])
@pytest.mark.parametrize("kind", [RowBackfill, BatchBackfill, EffectBackfill])
def test_a_real_run_stores_no_private_value_with_a_failed_row(url, engine, kind, selected):
    def fail(self, row):
        if kind is BatchBackfill:
            row = self.session.get(Account, row.keys[0])
        raise ValueError(f"{row.api_token} {row.iban} {row.options['smtp']} {row.shipping}")

    heard = []
    run_backfill(
        backfill(sa.select(selected), fail, kind), url, raise_on_error=False, subscribers=[heard.append]
    )
    with engine.connect() as connection:
        errors = connection.scalars(sa.text("SELECT error FROM backfill_failures")).all()
    assert errors == ["ValueError: *** *** {'apiKey': '***'} post"] * 2
    assert "hush" not in repr(heard)
