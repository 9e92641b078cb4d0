"""Throwaway database servers on loopback.

    with PostgreSQL() as server:
        url = server.create_database()
        with server.replica() as replica:
            replica_url = replica.url(url)

The environment chooses what runs:

BACKFILL_TEST_SERVERS         the folder in which `make test` installs the servers
BACKFILL_TEST_POSTGRESQL_BIN  the folder that holds another `postgres`
BACKFILL_TEST_MYSQL_BIN       the folder that holds another `mysqld`, or `mariadbd`
BACKFILL_TEST_PGBOUNCER=1     PostgreSQL URLs lead through PgBouncer in transaction mode
"""

from tests.support.servers.base import Server, ServerMissing
from tests.support.servers.mysql import MySQL
from tests.support.servers.postgresql import PostgreSQL

SERVERS = {server.name: server for server in (PostgreSQL, MySQL)}

__all__ = ["SERVERS", "MySQL", "PostgreSQL", "Server", "ServerMissing"]
