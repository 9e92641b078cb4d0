"""It listens to every mapper and session, so it is imported only by processes of its own."""

import warnings

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy_continuum import make_versioned

from backfill_dagster import BatchBackfill, EffectBackfill, RowBackfill, run_backfill
from tests.engine.applications import FAILING, ROWS
from tests.support import engine_for
from tests.support.workers import trap

warnings.simplefilter("error", sa.exc.SAWarning)
make_versioned(user_cls=None)


class Base(orm.DeclarativeBase):
    pass


class Article(Base):
    __tablename__ = "articles"
    __versioned__ = {}
    __table_args__ = (sa.CheckConstraint("n >= 0"),)
    id = orm.mapped_column(sa.Integer, primary_key=True, autoincrement=False)
    n = orm.mapped_column(sa.Integer, default=0)


orm.configure_mappers()


def prepare(url):
    Base.metadata.create_all(engine := engine_for(url))
    with engine.begin() as connection:
        connection.execute(Article.__table__.insert(), [{"id": i} for i in range(1, ROWS + 1)])


def handle(session, article):
    article.n += 1
    changed = session.scalar(sa.select(sa.func.count()).where(Article.n > 0))
    trap(article.id)
    if article.id == FAILING[0]:
        raise ValueError("a bad row")
    article.n = -1 if article.id == FAILING[1] else article.n + changed


def reference_loop(url):
    engine = engine_for(url)
    for key in range(1, ROWS + 1):
        with orm.Session(engine) as session:
            try:
                handle(session, session.get(Article, key))
                session.commit()
            except ValueError, sa.exc.DBAPIError:
                session.rollback()


class Job(RowBackfill):
    name = "versions"

    def collection(self):
        return sa.select(Article)

    def process(self, article):
        handle(self.session, article)


class InBatches(BatchBackfill):
    name = "in_batches"
    collection = Job.collection

    def process_batch(self, batch):
        for article in batch.rows():
            article.n = -1 if article.id in FAILING else 1


class Calls(EffectBackfill):
    name = "calls"
    collection = Job.collection

    def perform(self, article):
        article.n = -1 if article.id in FAILING else 2


def run_the_other_kinds(url):
    for cls in (Job, InBatches, Calls):
        report = run_backfill(cls, url, dry_run=True, samples=2).dry_run
        assert all(
            "inserted into articles_version" in str(sample.other_writes) for sample in report.samples[:1]
        )
    for cls in (InBatches, Calls):
        assert run_backfill(cls, url, raise_on_error=False).left_over == len(FAILING)
