"""`preserve` keeps a backfill from marking every row as just edited."""

from datetime import datetime

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import BackfillError, BatchBackfill, EffectBackfill, RowBackfill, run_backfill
from tests.support.items import backfill

OLD, GIVEN = datetime(2001, 2, 3), datetime(2010, 1, 1)
ALL = ("edited_at", "stamped_at", "server_at")


class Base(orm.DeclarativeBase):
    pass


class Post(Base):
    __tablename__ = "posts"

    id = orm.mapped_column(sa.Integer, primary_key=True, autoincrement=False)
    n = orm.mapped_column(sa.Integer, default=0)
    edited_at = orm.mapped_column("edited", sa.DateTime, default=OLD, onupdate=datetime.now)
    stamped_at = orm.mapped_column(sa.DateTime, default=OLD, onupdate=sa.func.now())
    server_at = orm.mapped_column(sa.DateTime, default=OLD)  # MySQL sets it, unknown to the model.


posts = Post.__table__


@pytest.fixture
def stored(engine):
    Base.metadata.create_all(engine)
    with engine.begin() as connection:
        if engine.name == "mysql":
            connection.exec_driver_sql(
                "ALTER TABLE posts MODIFY server_at DATETIME ON UPDATE CURRENT_TIMESTAMP"
            )
        connection.execute(posts.insert(), [{"id": key} for key in range(1, 6)])

    def read():
        with engine.connect() as connection:
            return set(connection.execute(sa.select(*list(posts.c)[1:])))

    return read


def assign(_, post):
    post.n += 1


def assign_and_flush(self, post):
    post.n += 1
    self.session.flush()


def assign_and_query(self, post):
    post.n += 1
    self.session.scalar(sa.select(sa.func.count()).select_from(Post))
    assert post.stamped_at == OLD


def update_by_sql(self, batch):
    self.session.execute(sa.update(Post).where(Post.id.in_(batch.keys)).values(n=Post.n + 1))


WAYS = [
    (Post, assign, RowBackfill),
    (Post, assign_and_flush, RowBackfill),
    (Post, assign_and_query, RowBackfill),
    (Post.id, lambda *_: {"n": Post.n + 1}, RowBackfill),
    (Post, lambda _, batch: batch.update(n=Post.n + 1), BatchBackfill),
    (Post, update_by_sql, BatchBackfill),
    (Post, assign, EffectBackfill),
]


def test_preserved_columns_stay_in_every_way_of_writing(url, stored):
    for done, (selected, handler, kind) in enumerate(WAYS, 1):
        cls = backfill(sa.select(selected), handler, kind, name=f"way_{done}", preserve=ALL)
        run_backfill(cls, url, batch_size=4)  # The last batch has one row, which is not written in bulk.
        assert stored() == {(done, OLD, OLD, OLD)}, done


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("handler", "kind"),
    [
        (lambda *_: {"n": 1, "edited_at": GIVEN}, RowBackfill),
        (lambda self, post: setattr(post, "edited_at", GIVEN) or self.session.flush(), RowBackfill),
        (lambda _, batch: batch.update(edited_at=GIVEN), BatchBackfill),
    ],
)
def test_a_given_value_wins_and_other_columns_move(url, stored, handler, kind):
    run_backfill(backfill(sa.select(Post), handler, kind, preserve=("edited_at",)), url, batch_size=4)
    assert {(row.edited, row.stamped_at > OLD) for row in stored()} == {(GIVEN, True)}


def test_returning_a_columns_own_value_keeps_it(url, stored):
    def own_values(post):
        return {name: getattr(post, name) for name in ALL}

    def plain(self, post):
        self.session.flush()
        return {"n": post.n + 1, **own_values(post)}

    def assigned(_, post):
        post.n += 1
        return own_values(post)

    for done, handler in enumerate(
        [lambda _, post: {"n": post.n + 1, **own_values(post)}, plain, assigned], 1
    ):
        run_backfill(backfill(sa.select(Post), handler, name=f"way_{done}"), url)
        assert stored() == {(done, OLD, OLD, OLD)}, done
    assert run_backfill(backfill(sa.select(Post), lambda _, post: own_values(post)), url).changed == 0


def test_the_dry_run_suggests_it(url, engine, stored):
    def suggestions(**attributes):
        report = run_backfill(backfill(sa.select(Post), assign, **attributes), url, dry_run=True).dry_run
        return [warning for warning in report.warnings if "preserve" in warning]

    [suggestion] = suggestions()
    names = (
        '"edited_at", "server_at", "stamped_at"' if engine.name == "mysql" else '"edited_at", "stamped_at"'
    )
    assert f"`preserve = ({names})`" in suggestion
    assert suggestions(preserve=ALL) == []


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("preserve", "message"), [("edited_at", "needs a tuple"), (("edited_on",), "no column 'edited_on'")]
)
def test_a_wrong_preserve_is_refused(url, stored, preserve, message):
    with pytest.raises(BackfillError, match=message):
        run_backfill(backfill(sa.select(Post), assign, preserve=preserve), url)


def test_an_update_with_ordered_values_preserves_too(url, stored):
    def process(self, post):
        update = posts.update().where(posts.c.id == post.id)
        self.session.execute(update.ordered_values((posts.c.n, 1), (posts.c.stamped_at, GIVEN)))

    run_backfill(backfill(sa.select(Post), process, preserve=ALL), url)
    assert stored() == {(1, OLD, GIVEN, OLD)}
