"""Handlers built from small steps, the tables that they work on, and the loop that says what is right."""

import copy
import functools
import warnings
from contextlib import suppress
from dataclasses import dataclass

import sqlalchemy as sa
from hypothesis import strategies as st
from sqlalchemy import orm

from backfill_dagster import RowBackfill

ROWS = 9
ON_2_0 = sa.__version__.startswith("2.0.")
metadata = sa.MetaData()


def key():
    return sa.Column("id", sa.Integer, primary_key=True, autoincrement=False)


def number(name, *extra):
    return sa.Column(name, sa.Integer, *extra, nullable=False, default=0)


regions = sa.Table("regions", metadata, key(), number("rate"))
owners = sa.Table(
    "owners",
    metadata,
    key(),
    sa.Column("region_id", sa.ForeignKey("regions.id")),
    number("score"),
    sa.Column("doc", sa.JSON),
)
nodes = sa.Table(
    "nodes",
    metadata,
    key(),
    sa.Column("owner_id", sa.ForeignKey("owners.id")),
    sa.Column("boss_id", sa.Integer),
    *map(number, ["n", "m", "skip", "version", "events", "fired"]),
    number("small", sa.CheckConstraint("small < 10")),
    sa.Column("place", sa.Integer, unique=True),
    sa.Column("doc", sa.JSON),
)
parts = sa.Table("parts", metadata, key(), sa.Column("node_id", sa.Integer), number("amount"))
logs = sa.Table(
    "logs",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("owner_id", sa.ForeignKey("owners.id")),
    sa.Column("node_id", sa.Integer),
    number("amount"),
)


class Remembers:
    @functools.cached_property
    def memory(self):
        return {"calls": 0}


def models(variant):
    """Classes over the same tables. The variant gives Node a version counter or a mapper event."""
    registry = orm.registry()
    names = ["Region", "Owner", "Node", "Part", "Log"]
    region, owner, node, part, log = classes = [type(name, (Remembers,), {}) for name in names]

    def by_node(target, table):
        join = nodes.c.id == orm.foreign(table.c.node_id)
        return orm.relationship(target, primaryjoin=join, order_by=table.c.id, backref="node")

    registry.map_imperatively(region, regions)
    registry.map_imperatively(part, parts)
    registry.map_imperatively(log, logs)
    region_link = orm.relationship(region, backref=orm.backref("owners", order_by=owners.c.id))
    links = {"region": region_link, "logs": orm.relationship(log)}
    registry.map_imperatively(owner, owners, properties=links)
    links = {
        "owner": orm.relationship(owner, backref=orm.backref("nodes", order_by=nodes.c.id)),
        "boss": orm.relationship(node, primaryjoin=orm.foreign(nodes.c.boss_id) == orm.remote(nodes.c.id)),
        "parts": by_node(part, parts),
        "logs": by_node(log, logs),
    }
    version = nodes.c.version if variant == "version" else None
    registry.map_imperatively(node, nodes, properties=links, version_id_col=version)
    if variant == "event":
        sa.event.listen(node, "before_update", lambda _m, _c, row: setattr(row, "events", row.events + 1))
    registry.configure()
    return dict(zip(names, classes, strict=True))


with warnings.catch_warnings(action="ignore", category=sa.exc.SAWarning):  # The variants share their tables.
    MODELS = {variant: models(variant) for variant in ["plain", "version", "event"]}


def seed(connection):
    for table in reversed(metadata.sorted_tables):
        connection.execute(table.delete())
    connection.execute(regions.insert(), [{"id": i, "rate": i * 7} for i in (1, 2)])
    connection.execute(
        owners.insert(), [{"id": i, "region_id": i % 2 + 1, "score": i, "doc": {"n": 0}} for i in (1, 2, 3)]
    )
    rows = [
        {"id": i, "owner_id": i % 3 + 1, "boss_id": i * 4 % ROWS + 1, "n": i, "skip": int(i in {3, 7})}
        for i in range(1, ROWS + 1)
    ]
    connection.execute(nodes.insert(), [row | {"place": row["id"], "doc": {"n": 0}} for row in rows])
    connection.execute(parts.insert(), [{"id": i, "node_id": i % 7 + 1, "amount": i} for i in range(1, 15)])


def contents(connection):
    """Every table, less the ids that a sequence gave."""
    return {
        table.name: connection.execute(
            sa.select(*(c for c in table.c if c is not logs.c.id)).order_by(table.c.id)
        ).all()
        for table in metadata.sorted_tables
    }


_NEXT_ROW = "UPDATE nodes SET m = m + 100 WHERE id = NEW.id + 1"
_OWNER = "UPDATE owners SET score = score + 1 WHERE id = NEW.owner_id"
TRIGGERS = {
    "postgresql": {
        "own row": ("BEFORE UPDATE", "NEW.fired = OLD.fired + 1"),
        "next row": ("AFTER UPDATE OF n", _NEXT_ROW),
        "owner": ("AFTER UPDATE", _OWNER),
    },
    "mysql": {
        "own row": ("BEFORE UPDATE", "SET NEW.fired = OLD.fired + 1"),
        "next row": ("BEFORE UPDATE", "SET NEW.fired = (SELECT sum(n) FROM nodes)"),  # it may only read them
        "owner": ("AFTER UPDATE", _OWNER),
    },
    "sqlite": {
        "own row": ("AFTER UPDATE", "UPDATE nodes SET fired = fired + 1 WHERE id = NEW.id"),
        "next row": ("AFTER UPDATE OF n", _NEXT_ROW),
        "owner": ("AFTER UPDATE", _OWNER),
    },
}


def set_trigger(connection, name):
    send, server = connection.exec_driver_sql, connection.dialect.name.replace("mariadb", "mysql")
    send("DROP TRIGGER IF EXISTS on_nodes" + " ON nodes" * (server == "postgresql"))
    if name:
        when, body = TRIGGERS[server][name]
        action = f"BEGIN {body}; END"
        if server == "postgresql":
            function = f"BEGIN {body}; RETURN NEW; END"
            send(f"CREATE OR REPLACE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ {function} $$")
            action = "EXECUTE FUNCTION f()"
        send(f"CREATE TRIGGER on_nodes {when} ON nodes FOR EACH ROW {action}")


DEFAULTS = {"inner": {}}


class Steps:
    """One call of a handler. Each public method is a step."""

    def __init__(self, session, row, classes, changed_in_place):
        self.session, self.row, self.id, self.returned = session, row, row.id, {}
        self._is_object, self._changed_in_place = not isinstance(row, sa.Row), changed_in_place
        self._held = []  # The session holds objects weakly, and the result must not depend on the collector.
        vars(self).update(classes)

    def _set(self, name, value):
        if self._is_object:
            setattr(self.row, name, value)
        else:
            self.returned[name] = value

    def _add_to(self, name, amount):
        amount = int(amount)  # This fails the row that reads an expression before it is flushed.
        self._set(name, (self.returned.get(name, getattr(self.row, name)) * 3 + amount) % 1_000_003)

    def _hold(self, found):
        self._held.append(found)
        return found

    @property
    def _node(self):
        return self.row if self._is_object else self._hold(self.session.get(self.Node, self.id))

    @property
    def _owner(self):
        if self._is_object:
            return self._hold(self.row.owner)
        return self._hold(self.session.get(self.Owner, self.row.owner_id))

    # Steps that leave rows independent, each by itself.

    def own_column(self):
        self._add_to("n", 1)

    def returned_column(self):
        self.returned["m"] = self.id * 5

    def same_value(self):
        self._set("n", self.row.n)

    def own_document(self):
        self.row.doc["n"] = self.row.doc.get("n", 0) + 1
        self._changed_in_place(self.row)

    def shared_document(self):
        document = dict(DEFAULTS)
        document["inner"]["id"] = self.id
        self._set("doc", document)

    def take_next_place(self):
        self._set("place", self.id + 1)

    def take_previous_place(self):
        self._set("place", self.id - 1)

    def move_to_another_owner(self):
        self._set("owner_id", (self.id + 1) % 3 + 1)

    def stop_matching(self):
        self._set("skip", 1)

    def state_on_own_object(self):
        self._node.memory["calls"] += 1
        self._add_to("n", self._node.memory["calls"])

    def read_owner(self):
        self._add_to("n", self._owner.score + self._owner.doc["n"])

    def read_region(self):
        self._add_to("m", self._owner.region.rate)

    def read_parts(self):
        self._add_to("n", sum(part.amount * i for i, part in enumerate(self._node.parts, 1)))

    def query_owners(self):
        self._add_to("m", int(self.session.scalar(sa.select(sa.func.sum(self.Owner.score)))))

    def add(self):
        self.session.add(self.Log(owner_id=self.row.owner_id, amount=self.id))

    def add_linked(self):
        self.session.add(self.Log(node=self._node))

    def raise_error(self):
        raise ValueError

    def be_rejected(self):
        self._set("small", 10)

    def add_rejected(self):
        self.session.add(self.Log(owner_id=99))

    # Steps that do not.

    def own_expression(self):
        self._set("m", self.Node.m + self.Node.n)

    def change_owner(self):
        self._owner.score += self.id

    def change_owner_by_expression(self):
        self._owner.score = self.Owner.score + 1

    def change_owner_document(self):
        self._owner.doc["n"] += 1
        self._changed_in_place(self._owner)

    def state_on_owner(self):
        self._owner.memory["calls"] += 1
        self._add_to("n", self._owner.memory["calls"])

    def change_parts(self):
        for part in self._node.parts:
            part.amount += 1

    def read_boss(self):
        self._add_to("n", self._hold(self._node.boss).n)

    def change_boss(self):
        self._hold(self._node.boss).n += 10

    def read_siblings(self):
        self._add_to("n", sum(node.n for node in self._owner.nodes))

    def read_back_through_a_part(self):
        self._add_to("m", sum(part.node.n for part in self._node.parts))

    def query_nodes(self):
        self._add_to("n", self.session.scalar(sa.select(sa.func.max(nodes.c.n))))

    def query_without_autoflush(self):
        with self.session.no_autoflush:
            self._add_to("m", self.session.scalar(sa.select(sa.func.max(self.Node.n))))

    def query_by_text(self):
        self._add_to("m", self.session.scalar(sa.text("SELECT count(*) FROM logs")))

    def query_with_options(self):
        few = orm.selectinload(self.Owner.logs.and_(self.Log.amount < self.id))
        owner = self._hold(self.session.scalar(sa.select(self.Owner).options(few).filter_by(id=1)))
        self._add_to("m", len(owner.logs))

    def write_by_text(self):
        self.session.execute(sa.text("UPDATE nodes SET n = n + 7 WHERE id = :id"), {"id": self.id + 1})

    def write_own_row_by_text(self):
        self.session.execute(sa.text("UPDATE nodes SET n = n + 7 WHERE id = :id"), {"id": self.id})

    def reverse_a_shared_collection(self):
        self._owner.region.owners.reverse()
        self._add_to("m", self._owner.region.owners[0].id)

    def add_then_find(self):
        self.session.add(self.Part(id=200 + self.id, amount=self.id))
        self._add_to("m", self.session.scalars(sa.select(self.Part.amount).filter_by(id=200 + self.id)).one())

    def add_then_follow_its_key(self):
        self.session.add(part := self.Part(id=300 + self.id, node_id=1))
        self.session.scalar(sa.select(self.Region.rate).limit(1))
        self._add_to("m", part.node is None)

    def write_owner_by_sql(self):
        self.session.execute(owners.update().values(score=owners.c.score + 1))

    def write_by_raw_cursor(self):
        self.session.connection().connection.cursor().execute("UPDATE regions SET rate = rate + 1")

    def flip_next_row(self):
        self.session.execute(nodes.update().where(nodes.c.id == self.id + 1).values(skip=1 - nodes.c.skip))

    def add_once(self):
        if not self._owner.logs:
            self.session.add(self.Log(owner_id=self._owner.id))

    def add_to_collection(self):
        self._node.logs.append(self.Log(amount=len(self._node.logs)))

    def add_then_use_its_id(self):
        self.session.add(log := self.Log(amount=1))
        self.session.scalar(sa.select(self.Region.rate).limit(1))
        self._add_to("m", log.id is None)

    def delete_part(self):
        for part in self._node.parts[:1]:
            self.session.delete(part)

    def delete_next_row(self):
        if following := self.session.get(self.Node, self.id + 1):
            self.session.delete(following)

    def flush(self):
        self.session.flush()

    def expire_own(self):
        self.session.expire(self._node)

    def expire_all(self):
        self.session.expire_all()

    def refresh_owner(self):
        self.session.refresh(self._owner, with_for_update=True)

    def expunge_all(self):
        self.session.flush()
        self.session.expunge_all()

    def state_on_session(self):
        self.session.info["calls"] = self.session.info.get("calls", 0) + 1
        self._add_to("n", self.session.info["calls"])

    def savepoint_rolled_back(self):
        node = self._node
        with suppress(ValueError), self.session.begin_nested():
            node.doc["undone"] = True
            self._changed_in_place(node)
            raise ValueError

    def savepoint_rolled_back_after_a_flush(self):
        node = self._node
        with suppress(ValueError), self.session.begin_nested():
            node.m = 77
            self.session.flush()
            raise ValueError

    def add_owner(self):
        self.session.add(self.Owner(id=10 + self.id, region_id=1, doc={"n": 0}))

    def move_to_the_next_rows_owner(self):
        self._set("owner_id", 11 + self.id)

    def insert_by_sql(self):
        self.session.execute(logs.insert().values(owner_id=self.row.owner_id, amount=self.row.n))

    def savepoint_around_a_conflict(self):
        with suppress(sa.exc.IntegrityError), self.session.begin_nested():
            self.session.add(self.Part(id=100 + self.id // 3, amount=self.id))

    def savepoint_left_open(self):
        self.session.begin_nested()
        self.session.add(self.Log(amount=2))


STEPS = [name for name in vars(Steps) if not name.startswith("_")]
INDEPENDENT = STEPS[: STEPS.index("own_expression")]
# The shortcut of the plain lane holds only while no step names the walked table.
BESIDE_THE_ROW = [
    *("own_column", "returned_column", "own_document", "take_next_place", "stop_matching", "read_region"),
    *("change_owner", "change_owner_by_expression", "change_owner_document", "change_parts", "delete_part"),
    *("query_by_text", "insert_by_sql", "write_owner_by_sql", "add_to_collection", "add_linked", "add_once"),
    *("add_owner", "move_to_the_next_rows_owner", "flush", "expunge_all", "refresh_owner"),
    "savepoint_rolled_back_after_a_flush",
]
FAILING = {"raise_error", "be_rejected", "add_rejected"}

other = nodes.alias("other")
FILTERS = {
    "all": sa.true(),
    "own column": nodes.c.skip == 0,
    "siblings": ~sa.exists().where(other.c.owner_id == nodes.c.owner_id, other.c.n > ROWS * 2),
    "logs": ~sa.exists().where(logs.c.owner_id == nodes.c.owner_id),
}


@dataclass(frozen=True)
class Handler:
    steps: list[tuple[str, int | None]]  # Each has the one row that takes it, or None for all.
    rows: str = "plain"  # "core", or a variant of the classes.
    where: str = "all"
    trigger: str | None = None
    eager: bool = False

    @property
    def classes(self):
        return MODELS.get(self.rows, MODELS["plain"])

    @property
    def select(self):
        node = self.classes["Node"]
        select = sa.select(nodes if self.rows == "core" else node).where(FILTERS[self.where])
        eager = self.eager and self.rows != "core"
        return select.options(orm.selectinload(node.owner), orm.selectinload(node.parts)) if eager else select

    def __call__(self, session, row, changed_in_place=lambda _: None):
        steps = Steps(session, row, self.classes, changed_in_place)
        for name, only in self.steps:
            if only in {None, steps.id}:
                getattr(steps, name)()
        return steps.returned

    def backfill(self, name):
        methods = {"collection": lambda _: self.select, "process": lambda own, row: self(own.session, row)}
        return type("Generated", (RowBackfill,), {"name": name, **methods})


def _steps(names):
    rows = st.sampled_from([None, None, None, 5, 8])
    return st.tuples(st.sampled_from(names), rows).map(lambda s: (s[0], s[1] or 4) if s[0] in FAILING else s)


_REPLACING = [
    ("take_next_place", "take_previous_place"),
    ("move_to_the_next_rows_owner", "move_to_another_owner"),
]


def _is_judged_alike(handler):
    """The fast lane has no autoflush, so it never sends a bad value that the handler replaces."""
    steps = {name for name, _ in handler.steps}
    return not any(steps.issuperset(pair) for pair in _REPLACING)


handlers = st.builds(
    Handler,
    steps=st.one_of(
        st.lists(_steps(INDEPENDENT), min_size=1, max_size=5),
        st.lists(_steps(INDEPENDENT) | _steps(STEPS), min_size=1, max_size=5),
        st.lists(_steps(STEPS), min_size=2, max_size=6),
        st.lists(_steps(BESIDE_THE_ROW), min_size=2, max_size=4),
    ),
    rows=st.sampled_from(["plain", "plain", "core", "version", "event"]),
    where=st.sampled_from(["all", "all", "own column", "own column", "siblings", "logs"]),
    trigger=st.sampled_from([None] * 5 + list(TRIGGERS["sqlite"])),
    eager=st.sampled_from([False, False, True]),
).filter(_is_judged_alike)


class Session(orm.Session):
    def execute(self, statement, *arguments, **options):
        """Flushes before Core statements too, as SQLAlchemy does from 2.1 on and a backfill always has."""
        if self.autoflush and not self._flushing:
            self.flush()
        return super().execute(statement, *arguments, **options)

    def scalar(self, statement):
        return self.execute(statement).scalar()


def reference_loop(engine, handler):
    """Each row in key order, in a transaction and a session of its own. Returns the rows that failed."""
    failed = []
    for row_id in range(1, ROWS + 1):
        try:
            with (Session if ON_2_0 else orm.Session)(engine) as session, session.begin():
                _handle_alone(session, handler, row_id)
        except Exception:
            failed.append(row_id)
    return failed


def _handle_alone(session, handler, row_id):
    def changed_in_place(row):
        if not isinstance(row, sa.Row):
            orm.attributes.flag_modified(row, "doc")

    row = session.execute(handler.select.where(nodes.c.id == row_id).with_for_update(of=nodes)).first()
    if row is None:
        return
    if handler.rows != "core":
        for name, value in handler(session, row[0], changed_in_place).items():
            setattr(row[0], name, value)
        return
    before = copy.deepcopy(row._asdict())
    values = {"doc": row.doc} | handler(session, row, changed_in_place)
    session.flush()
    if values["doc"] is row.doc and row.doc == before["doc"]:
        del values["doc"]
    now = session.execute(sa.select(nodes).where(nodes.c.id == row_id)).mappings().first() or before
    if any(
        isinstance(v, sa.ColumnElement) or v != before[name] or v != now[name] for name, v in values.items()
    ):
        assert session.execute(nodes.update().where(nodes.c.id == row_id).values(values)).rowcount == 1
