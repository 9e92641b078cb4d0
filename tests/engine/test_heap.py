import gc

from backfill_dagster import run_backfill
from tests.support import engine_for
from tests.support.items import BumpRows, Items


def test_batches_do_not_pay_for_collecting_what_was_loaded_before_them(sqlite_url):
    earlier, collectable = [], []

    class Watched(BumpRows):
        def before_batch(self):
            collectable.append(any(found is earlier for found in gc.get_objects()))

    Items(engine_for(sqlite_url)).fill(1)
    run_backfill(Watched, sqlite_url)
    assert set(collectable) == {False}
    assert gc.get_freeze_count() == 0


def test_a_hosts_own_freeze_is_left_alone(sqlite_url):
    Items(engine_for(sqlite_url)).fill(1)
    frozen = [[]]
    gc.freeze()
    try:
        later = [[]]
        run_backfill(BumpRows, sqlite_url)
        collectable = {id(found) for found in gc.get_objects()}
        assert (id(frozen) in collectable, id(later) in collectable) == (False, True)
    finally:
        gc.unfreeze()
