"""Loads claimed rows, calls `perform` or `perform_batch` on them, and works out what is to be saved."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.orm.attributes import instance_state

from backfill_dagster.backfill import Backfill, EffectBackfill, overrides, session_of_call
from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.catalog import ServerCatalog
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading import row_policies
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.private_columns import PrivateColumns
from backfill_dagster.database.statements import Statement
from backfill_dagster.database.writing import commit_listeners
from backfill_dagster.database.writing.application import handing_out
from backfill_dagster.database.writing.bulk_update import Writer
from backfill_dagster.database.writing.changes import RowCaller
from backfill_dagster.database.writing.in_place import fingerprint, is_mutable
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.database.writing.unlocked_row import (
    ByIdentity,
    StoredValues,
    UnlockedRows,
    UnlockedSession,
)
from backfill_dagster.engine.batches.independence import Independence, NotIndependent
from backfill_dagster.errors import InvalidBackfill, NotPerformed, RetryLater
from backfill_dagster.state.failures import Entry
from backfill_dagster.state.ledger import Claim

Stage = Literal["loading", "performing", "saving"]

LARGEST_GROUP = 500
GROUP_SECONDS = 0.25  # Rows that were loaded together are too old to be performed after these.


@dataclass(slots=True, eq=False)
class Effect:
    """One row's effect. It is "due" until its call ends, and again if the call is put off."""

    identity: KeyValue
    key: KeyValue
    position: int  # In the window.
    digest: str
    claim: Claim
    claimed_before: bool = False  # An earlier call for this row may have reached the receiver.
    entry: Entry | None = None  # How the run listed the row before this batch.
    state: Literal["due", "gone", "performed", "failed"] = "due"
    values: dict[str, Any] | None = None  # Plain values, which any later transaction can write.
    changed: bool = False
    error: BaseException | None = None
    stage: Stage = "loading"  # Of the error.
    settled: bool = False
    private: Callable[[], list[str]] = list  # The texts of its call's rows that an error must not quote.

    def fail(self, error: BaseException, stage: Stage) -> None:
        put_off = isinstance(error, RetryLater) and stage != "saving"
        self.state, self.error, self.stage = "due" if put_off else "failed", error, stage
        self.values, self.changed = None, False

    @property
    def in_doubt(self) -> bool:
        refused = self.stage == "performing" and isinstance(self.error, NotPerformed)
        return self.claimed_before or not (self.stage == "loading" or refused)


class Tools:
    """What all the calls of one worker share."""

    def __init__(self, connection: sa.Connection, backfill: EffectBackfill, collection: Collection) -> None:
        self.backfill, self.collection = backfill, collection
        self.in_bulk = overrides(backfill, "perform_batch")
        self.private = PrivateColumns(collection, backfill.private_columns)
        self.catalog, self.writer = ServerCatalog(collection.dialect), Writer(collection)
        self.rules, self.stored = (
            Independence(connection, collection, self.catalog),
            StoredValues(connection, collection),
        )
        self.mutable = {
            name: at
            for name, at in collection.positions.items()
            if is_mutable(collection.columns[name].type, connection.dialect)
            and not collection.selects_objects
        }
        self.rows: dict[int, Effect] = {}  # Those being performed, by the id of the row.
        self.thread = threading.local()
        self.caller = RowCaller(
            self.perform_batch if self.in_bulk else backfill.perform, collection, connection.dialect
        )
        backfill.idempotency_key = self._idempotency_key

    def perform_batch(self, _row: Any) -> Any:
        """Stands in for a call on one row, to give `RowCaller` that row's part of the answer."""
        return self.thread.answer

    def _idempotency_key(self, row: Any) -> str:
        effect = self.rows.get(id(row))
        if effect is None and not self.in_bulk:  # The call has only one row, whatever stands for it.
            call = session_of_call.get()
            session = call[1] if call else vars(self.backfill).get("session")
            effect = getattr(session, "info", {}).get(Effect)
        if effect is None:
            raise InvalidBackfill("`idempotency_key` takes one of the rows that the call was given.")
        return effect.claim.idempotency_key


class Group:
    """Rows that are claimed together, and performed one call after another in one session.

    A call that leaves the database alone and changes only plain columns of its rows leaves them in `values`.
    Any other call is `in_transaction`: nothing can tell what a statement did, so that transaction has to be
    the one that confirms the call. Such a call is the group's last, and so is one that fails.
    """

    def __init__(self, tools: Tools, select: ByIdentity, effects: list[Effect]) -> None:
        self._tools, self._select, self.effects = tools, select, effects
        self.current = effects  # The rows of the latest call.
        self.stage: Stage = "loading"
        self.in_transaction = self.used_session = self._wrote = False
        self.seconds = 0.0  # Spent in calls.
        self.loaded_ahead: tuple[UnlockedSession, float] | None = None  # With the claim, and when.
        self._stale: dict[KeyValue, set[Any]] | None = None  # Known once the call's rows are locked.

    def load(self, session: UnlockedSession, *, all_or_none: bool = False) -> None:
        """Read the rows without a lock. One that no longer matches is gone."""
        identities = [effect.identity for effect in self.effects]
        self._stored = UnlockedRows(session.guard.connection, self._tools.stored, identities)
        try:
            self._rows = self._select.read(session, identities)
        except sa.exc.DBAPIError:
            raise
        except Exception:  # A stored value does not suit its type, and only that row is to fail.
            if all_or_none:
                raise
            session.expunge_all()
            self._rows = {}
            for effect in self.effects:
                try:
                    self._rows |= self._select.read(session, [effect.identity])
                except sa.exc.DBAPIError:
                    raise
                except Exception as error:
                    effect.fail(error, "loading")
        if len(self._rows) < len(identities):
            row_policies.refuse_new_ones(session.guard.connection, self._tools.collection)
        self._stored.loaded(self._rows)

    def perform(
        self, session: UnlockedSession, begin: Callable[[bool], None], before_call: Callable[[], bool]
    ) -> None:
        """`begin` is told, before the first statement and the first write, whether to expect a write.

        `before_call` returns False to leave the remaining rows due. Pass any error to `fail`.
        """
        tools, self._session, self._begin_transaction = self._tools, session, begin
        for effect in self.effects:
            if effect.state != "failed":
                effect.state = "due" if effect.identity in self._rows else "gone"
        due = [effect for effect in self.effects if effect.state == "due"]
        session.autoflush, session.guard.on_statement = False, self._on_statement
        session.before_flush, session.on_lookup = self._before_flush, self._on_lookup
        session.on_connection = lambda: self._begin(write=session.guard.dialect.single_writer)
        token = session_of_call.set((tools.backfill, session))
        tools.rows |= (known := {id(self._rows[effect.identity]): effect for effect in due})
        try:
            with session.guard.watch():
                for self.current in [due] if tools.in_bulk and due else ([effect] for effect in due):
                    self.stage, self._looked_up = "loading", False
                    if not before_call():
                        return
                    self._call()
                    if self.in_transaction or self.seconds > GROUP_SECONDS:
                        return
        finally:
            session_of_call.reset(token)
            session.guard.on_statement = session.on_connection = None
            for row in known:
                del tools.rows[row]

    def fail(self, error: BaseException) -> None:
        self.in_transaction = False
        for effect in self.current:
            if effect.state == "performed" or (effect.state == "due" and effect.error is None):
                effect.fail(error, self.stage)

    def write_values(self, connection: sa.Connection, effects: Sequence[Effect]) -> dict[Effect, Exception]:
        """Returns the rows that were left alone, because the application changed them first."""
        if not (changes := {effect: effect.values for effect in effects if effect.values}):
            return {}
        stale = self._stale if self.in_transaction else None
        names = set[str]().union(*changes.values())
        stale = stale or self._stored.lock(connection, [effect.identity for effect in changes], names)
        conflicts: dict[Effect, Exception] = {
            effect: conflict
            for effect, values in changes.items()
            if (conflict := self._stored.conflict(stale[effect.identity], values))
        }
        self._tools.writer.write(
            connection, [(e.identity, v) for e, v in changes.items() if e not in conflicts]
        )
        return conflicts

    def _call(self) -> None:
        guard, started, self.stage = self._session.guard, time.monotonic(), "performing"
        rows = {effect: self._rows[effect.identity] for effect in self.current}
        private = self._tools.private.texts_later(rows.values())
        for effect in rows:
            effect.private = private
        try:
            if self._tools.in_bulk:
                answers = self._call_in_bulk(rows)
            else:
                [self._session.info[Effect]] = [effect] = self.current
                answers = {effect: self._tools.caller.call(rows[effect])}
            guard.raise_swallowed(undone=guard.error is None or self._session.is_active)
        except Exception as error:
            # A statement that failed earlier does not change what the call says of the receiver.
            if guard.interruption or not isinstance(error, RetryLater):
                guard.raise_if_not_the_rows_fault()
            raise
        finally:
            self.seconds += time.monotonic() - started
        self.stage = "saving"
        if self._session.is_customized or commit_listeners.awaits_commit(self._session):
            self._session.write_pending()
            if commit_listeners.any_held(guard.connection):
                self._begin(write=True)  # The commit that they await is then this call's own.
        elif (
            self._tools.collection.selects_objects
            or self._looked_up
            or self.in_transaction
            or self._session.new
        ):
            answers = self._save_objects(rows, answers)
        with guard.watch(on=False):
            if self.in_transaction and any(answers.values()):
                self._begin(write=True)
        for effect, values in answers.items():
            effect.state, effect.values, effect.changed = "performed", values, bool(values) or self._wrote

    def _call_in_bulk(self, rows: dict[Effect, Any]) -> dict[Effect, Any]:
        tools, mutable = self._tools, self._tools.mutable
        before = {e: {name: fingerprint(row[at]) for name, at in mutable.items()} for e, row in rows.items()}
        given = list(rows.values())
        result = tools.backfill.perform_batch(given)
        if result is None:
            given, result = list(rows.values()), [None] * len(rows)
        effects = {id(row): effect for effect, row in rows.items()}
        is_whole = len(given) == len(rows) and effects.keys() == set(map(id, given))
        if not (is_whole and isinstance(result, list | tuple) and len(result) == len(rows)):
            raise InvalidBackfill(
                f"`perform_batch` must return None, or a list with an entry for each of its {len(rows)} "
                "rows, and may not add to their list or take from it."
            )
        # The handler may have sorted its list, and answers in that order.
        pairs = [(effects[id(row)], row) for row in given]
        answered = [(pair, answer, before[pair[0]]) for pair, answer in zip(pairs, result, strict=True)]
        for (effect, row), answer, _ in answered:
            if isinstance(answer, Exception):
                effect.fail(answer, "performing")
                if tools.collection.selects_objects and row in self._session:
                    self._session.in_place.flag(row, forget=True)
                    self._session.expunge(row)  # Its changes are dropped.
        self.stage, answers = "saving", {}
        self._refuse_writes_to(
            [e.identity for (e, _), answer, _ in answered if isinstance(answer, Exception)]
        )
        for (effect, row), answer, old in answered:
            if not isinstance(answer, Exception):
                tools.thread.answer = answer
                in_place = {n: row[mutable[n]] for n in old if fingerprint(row[mutable[n]]) != old[n]}
                answers[effect] = in_place | (tools.caller.call(row) or {})
        return answers

    def _refuse_writes_to(self, refused: list[KeyValue]) -> None:
        """A refused row that committed as changed might never match the collection again."""
        if refused and self._stale is not None:
            with self._session.guard.watch(on=False):
                changed = self._stored.lock(self._session.guard.connection, refused)
            if any(columns != self._stale[identity] for identity, columns in changed.items()):
                raise ValueError("the call wrote to a row that it then refused: write only after the answer")

    def _save_objects(self, rows: dict[Effect, Any], answers: dict[Effect, Any]) -> dict[Effect, Any]:
        """Turn changes into plain values if they all allow it, and else flush them."""
        session = self._session
        objects = {e: rows[e] for e in answers} if self._tools.collection.selects_objects else {}
        if self._looked_up or self.in_transaction or self._tools.collection.loads_others:
            session.in_place.flag_all()
        elif session.in_place:
            for row in objects.values():
                session.in_place.flag(row)
        states = {effect: instance_state(row) for effect, row in objects.items()}
        modified: Any = compat.has_changed_objects(session)
        others = modified.difference(states.values())
        if not (
            self._wrote or session.new or session.deleted or any(session.is_modified(s.obj()) for s in others)
        ):
            with suppress(NotIndependent):
                values = {effect: self._plain_values(state) for effect, state in states.items()}
                for state in states.values():
                    compat.mark_unchanged(state, session)
                return answers | values
        if session.new or session.deleted or any(map(session.is_modified, session.dirty)):
            session.flush()
        return answers

    def _plain_values(self, state: compat.State) -> dict[str, Any]:
        rules = self._tools.rules
        model = rules.model(state.class_)
        if state.modified and (model.has_events or model.version):
            raise NotIndependent(None)
        return rules.take_changes(self._session.guard.connection, state, model) if state.modified else {}

    def _on_lookup(self, _mapper: object) -> None:
        self._looked_up = True

    def _on_statement(self, sent: Statement) -> None:
        """What a statement looks like decides only whether the rows are locked first, and what is counted."""
        self._begin(write=sent.kind != "read")  # The catalog needs a transaction to judge a SELECT.
        if not (self._wrote or self._tools.catalog.only_reads(self._session.guard.connection, sent)):
            self._begin(write=True)
            self._wrote = True

    def _before_flush(self) -> dict[compat.State, set[Any]]:
        self._begin(write=True)
        stale = self._stale if self._stale and self._tools.collection.selects_objects else {}
        return {instance_state(self._rows[identity]): columns for identity, columns in stale.items()}

    def _begin(self, *, write: bool) -> None:
        if self._stale is None and (write or not self.in_transaction):
            guard, self.in_transaction, self.used_session = self._session.guard, True, True
            with guard.watch(on=False):
                self._begin_transaction(write)
                if write:  # After this, the call's own writes cannot be taken for the application's.
                    self._stale = self._stored.lock(guard.connection, [e.identity for e in self.current])


@contextmanager
def call_session(
    backfill: Backfill, guard: StatementGuard, session: UnlockedSession | None = None
) -> Iterator[UnlockedSession]:
    session = session or UnlockedSession.open(backfill, guard)
    savepoint = guard.connection.get_nested_transaction()  # A dry run has one.
    try:
        with handing_out(backfill.session_factory, session):
            yield session
        guard.end_savepoints_after(savepoint, keep=True)
    except Exception:
        session.tell_of_failure()
        guard.end_savepoints_after(savepoint, keep=False)
        raise
    finally:
        session.discard()
