from sqlmodel import Field, Session, SQLModel, func, select

from backfill_dagster import RowBackfill
from tests.engine.applications import FAILING, ROWS
from tests.support import engine_for
from tests.support.workers import trap


class Hero(SQLModel, table=True):
    id: int = Field(primary_key=True)
    rank: int | None = None


class Award(SQLModel, table=True):
    id: int | None = Field(default=None, primary_key=True)
    hero_id: int


def prepare(url):
    SQLModel.metadata.create_all(engine := engine_for(url))
    with Session(engine) as session:
        session.add_all(Hero(id=i) for i in range(1, ROWS + 1))
        session.commit()
    engine.dispose()


def handle(session, hero):
    hero.rank = session.exec(select(func.count(Hero.rank))).one()
    session.add(Award(hero_id=hero.id))
    trap(hero.id)
    if hero.id in FAILING:
        raise ValueError("a bad row")


def reference_loop(url):
    engine = engine_for(url)
    for key in range(1, ROWS + 1):
        with Session(engine) as session:
            try:
                handle(session, session.get(Hero, key))
                session.commit()
            except ValueError:
                session.rollback()
    engine.dispose()


class Job(RowBackfill):
    name = "ranks"
    session_factory = Session

    def collection(self):
        return select(Hero)

    def process(self, hero):
        handle(self.session, hero)
