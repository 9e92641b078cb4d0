"""The servers and the proxy do what the other tests rely on."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.support import engine_for
from tests.support.processes import HOST
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

CREATE = "CREATE TABLE notes (body VARCHAR(20))"


def connect(url):
    return engine_for(url, poolclass=sa.NullPool).connect()


def write(url, statement):
    with connect(url) as connection:
        connection.exec_driver_sql(statement)
        connection.commit()


def add(url, body):
    write(url, f"INSERT INTO notes VALUES ('{body}')")


def notes(url):
    with connect(url) as connection:
        return set(connection.exec_driver_sql("SELECT body FROM notes").scalars())


def test_a_database_starts_empty_and_holds_any_text(url, engine, server):
    assert sa.inspect(engine).get_table_names() == []
    assert (server is None) == url.startswith("sqlite")
    write(url, CREATE)
    add(url, "żółw 🐢")
    assert notes(url) == {"żółw 🐢"}


def test_a_crashed_server_comes_back_with_its_data(server_url, server):
    write(server_url, CREATE)
    add(server_url, "kept")
    server.stop(crash=True)
    with pytest.raises(sa.exc.OperationalError):
        notes(server_url)
    server.start()
    assert notes(server_url) == {"kept"}


def test_an_open_transaction_does_not_keep_a_database(server_url, server):
    write(server_url, CREATE)
    with connect(server_url) as connection:
        connection.exec_driver_sql("INSERT INTO notes VALUES ('open')")
        server.drop_database(server_url)
        with pytest.raises(sa.exc.DBAPIError):
            connection.commit()


def test_a_replica_follows_falls_behind_and_takes_over(server_url, server):
    write(server_url, CREATE)
    add(server_url, "copied")
    replica = server.replica()
    replica_url = replica.url(server_url)
    assert notes(replica_url) == {"copied"}

    for body, hold, release in [
        ("paused", replica.pause_replay, replica.resume_replay),
        ("delayed", lambda: replica.set_delay(3600), lambda: replica.set_delay(0)),
        ("disconnected", replica.disconnect, replica.reconnect),
    ]:
        hold()
        add(server_url, body)
        with pytest.raises(TimeoutError):
            wait_until(lambda body=body: body in notes(replica_url), timeout=0.2)
        release()
        wait_until(lambda body=body: body in notes(replica_url))

    replica.promote()
    add(replica_url, "promoted")
    assert notes(replica_url) - notes(server_url) == {"promoted"}


@pytest.mark.parametrize("deliver", [True, False])
def test_the_proxy_cuts_one_connection_at_its_commit(server_url, deliver):
    write(server_url, CREATE)
    with Proxy(server_url, delay=0.001) as proxy:
        cut = proxy.cut_at_commit(after=b"'marked", deliver=deliver)
        with connect(proxy.url) as connection:
            connection.exec_driver_sql("INSERT INTO notes VALUES ('marked COMMIT')")
            add(proxy.url, "bystander")
            assert not cut.is_set()
            with pytest.raises(sa.exc.OperationalError):
                connection.commit()
        assert cut.is_set()
        add(proxy.url, "marked again")
    assert notes(server_url) == {"bystander", "marked again"} | ({"marked COMMIT"} if deliver else set())


def test_the_proxy_cuts_every_connection_and_accepts_new_ones(server_url):
    write(server_url, CREATE)
    with Proxy(server_url) as proxy, connect(proxy.url) as first, connect(proxy.url) as second:
        proxy.cut_all()
        for connection in (first, second):
            with pytest.raises(sa.exc.OperationalError):
                connection.exec_driver_sql("SELECT 1")
        assert notes(proxy.url) == set()


@pytest.mark.usefixtures("postgresql_url")
def test_a_server_and_its_files_go_when_their_owner_is_killed():
    script = (
        "from tests.support.servers import PostgreSQL\n"
        "server = PostgreSQL().start()\n"
        "print(server.port, server.execute('SHOW data_directory')[0][0], flush=True)\n"
        "input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parent.parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as owner:
        port, data = owner.stdout.readline().strip().split(maxsplit=1)
        assert Path(data).exists()
        owner.kill()
    wait_until(lambda: not Path(data).exists())
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((HOST, int(port)))
