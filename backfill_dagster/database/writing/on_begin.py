"""Calls the hook that prepares each transaction, as a row policy's variable needs."""

from backfill_dagster.backfill import Backfill, EffectBackfill, overrides, session_of_call
from backfill_dagster.database.writing.session import batch_session, run_hook
from backfill_dagster.database.writing.statement_guard import StatementGuard


def call_on_begin(backfill: Backfill, guard: StatementGuard) -> None:
    """An effect's transaction begins in the middle of its call, whose own session must not notice."""
    if not overrides(backfill, "on_begin"):
        return
    on_statement, guard.on_statement = guard.on_statement, None
    try:
        with batch_session(backfill, guard) as session:
            token = session_of_call.set((backfill, session))
            if not isinstance(backfill, EffectBackfill):
                backfill.session = session
            try:
                run_hook(session, backfill.on_begin)
            finally:
                session_of_call.reset(token)
    finally:
        guard.on_statement = on_statement
