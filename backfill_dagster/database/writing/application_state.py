"""Gives each row what the application keeps on a new session, and what `before_batch` has added to that."""

from collections.abc import Container
from typing import Any

from sqlalchemy import orm

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.writing.application import SessionRecipe
from backfill_dagster.database.writing.commit_listeners import is_bookkeeping

type Entry = tuple[bool, Any]  # True and a key of `info`, or False and the name of an attribute.


class ApplicationState:
    def __init__(self, session: orm.Session, recipe: SessionRecipe) -> None:
        self._session, self._recipe = session, recipe
        self._gathered: set[Entry] = set()  # By listeners, for a commit of their own.

    def construct(self) -> None:
        """Run the session's constructor. The attributes that it has before that are ours, and they last."""
        self._lasting = {*vars(self._session), *compat.LASTING_SESSION_ATTRIBUTES}
        self._recipe.initialize(self._session)
        compat.silence_commit_listeners(self._session, is_bookkeeping)
        self._constructed = self.entries()
        self.keep()

    def entries(self) -> dict[Entry, Any]:
        info, attributes = self._session.info, vars(self._session)
        added = attributes.keys() - self._lasting - compat.SESSION_ATTRIBUTES
        return {(True, k): v for k, v in info.items()} | {(False, k): attributes[k] for k in added}

    def note_gathered(self, known: Container[Entry]) -> None:
        self._gathered.update(key for key in self.entries() if key not in known)

    def keep(self) -> None:
        """What a hook has added so far is for every row."""
        self.info, self._listeners = dict(self._session.info), compat.own_commit_listeners(self._session)
        self._from_hook = {
            key: value
            for key, value in self.entries().items()
            if key not in self._gathered
            and not (key in self._constructed and self._constructed[key] is value)
        }

    def renew(self, *, wholly: bool) -> None:
        session = self._session
        if wholly or compat.commit_listeners(session) or compat.end_listeners(session):
            self._construct_again()
        elif session.info or self.info:
            session.info = dict(self.info)

    def _construct_again(self) -> None:
        """The state so far stays whole, for listeners that await the commit."""
        session = self._session
        lasting = {name: vars(session)[name] for name in self._lasting}
        session.__dict__ = {
            name: v for name, v in lasting.items() if name not in compat.LASTING_SESSION_ATTRIBUTES
        }
        self._recipe.initialize(session)
        vars(session).update(lasting)
        compat.silence_commit_listeners(session, is_bookkeeping, self._listeners)
        for (in_info, name), value in self._from_hook.items():
            (session.info if in_info else vars(session))[name] = value
