"""Connections that play the application, and so share no code with the product."""

import sqlalchemy as sa

DRIVERS = {"postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql"}
CONNECT_ARGS = {
    "sqlite": {"timeout": 30},
    # Prepared statements would hide their text from the proxy, and fail behind PgBouncer.
    "postgresql": {"prepare_threshold": None},
}


def engine_for(url, **options):
    """Return an ordinary engine on a plain URL. The options go to `create_engine`."""
    url = sa.make_url(url)
    connect_args = CONNECT_ARGS.get(url.get_backend_name(), {}) | options.pop("connect_args", {})
    url = url.set(drivername=DRIVERS.get(url.drivername, url.drivername))
    # Tests let it act from inside a handler, to have the application write at just that moment.
    options.setdefault("execution_options", {"outside_batch": True})
    return sa.create_engine(url, connect_args=connect_args, **options)
