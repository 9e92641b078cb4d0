"""Reads a URL's options as applications and cloud consoles write them. None is dropped in silence."""

import ssl
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from backfill_dagster.errors import InvalidInput

_YES, _NO = {"true", "1", "yes", "on"}, {"false", "0", "no", "off"}
# These limit prepared statements, of which we make none.
_MET_ANYWAY = {"prepared_statement_cache_size", "statement_cache_size", "pgbouncer"}
_LIBPQ_NAMES = {"ssl": "sslmode", "timeout": "connect_timeout"}
_LIBPQ_MODES = dict.fromkeys([*_YES, "no-verify"], "require") | dict.fromkeys(_NO, "disable")
_MYSQL_NAMES = dict.fromkeys(["ssl", "sslmode", "sslaccept"], "ssl_mode")
_MYSQL_MODES = {
    **dict.fromkeys(["disabled", "disable", *_NO], "DISABLED"),
    **dict.fromkeys(["preferred", "prefer"], "PREFERRED"),
    **dict.fromkeys(["required", "require", "accept_invalid_certs", *_YES], "REQUIRED"),
    "verify_ca": "VERIFY_CA",
    **dict.fromkeys(["verify_identity", "verify_full", "strict"], "VERIFY_IDENTITY"),
}
# Beside these, PyMySQL would drop the `ssl_ca` that SQLAlchemy hands it. It also takes "false" for true.
_PYMYSQL_FLAGS = {
    "ssl_verify_identity": "VERIFY_IDENTITY",
    "ssl_verify_cert": "VERIFY_CA",
    "ssl_disabled": "DISABLED",
}
_SQLITE_OPTIONS = {
    "uri",
    "timeout",
    "isolation_level",
    "detect_types",
    "check_same_thread",
    "cached_statements",
}


def unknown_option(name: str) -> InvalidInput:
    return InvalidInput(
        f"The database driver has no option `{name}`. Remove it from the URL or from `connect_args`, or give "
        "it the name that the driver knows."
    )


def for_the_driver(url: sa.URL) -> sa.URL:
    server, driver = url.get_backend_name(), url.get_driver_name()
    if server == "postgresql" and driver.startswith("psycopg"):
        return url.set(query=_for_libpq(url.query))
    is_uri = str(url.query.get("uri", "no")).lower() not in _NO
    if server == "sqlite" and not is_uri and (unknown := url.query.keys() - _SQLITE_OPTIONS):
        raise unknown_option(min(unknown))
    if driver in {"pymysql", "mysqldb"}:
        return url.set(query=_for_mysql(url.query))
    return url


def _for_libpq(given: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in given.items():
        if (own := _LIBPQ_NAMES.get(name, name)) == "sslmode":
            _set(options, own, _LIBPQ_MODES.get(str(value).lower(), value))
        elif name not in _MET_ANYWAY:
            _set(options, own, value)
    return options


def _for_mysql(given: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in given.items():
        own = name.replace("-", "_")
        if _MYSQL_NAMES.get(own.lower(), own) != "ssl_mode":
            _set(options, own, value)
        elif mode := _MYSQL_MODES.get(str(value).lower().replace("-", "_")):
            _set(options, "ssl_mode", mode)
        else:
            raise InvalidInput(
                f"The database URL has an unknown value for `{name}`. Write `ssl-mode=` and DISABLED, "
                "PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY."
            )
    flags = {mode: options.pop(name) for name, mode in _PYMYSQL_FLAGS.items() if name in options}
    if modes := [mode for mode, value in flags.items() if str(value).lower() not in _NO]:
        if (modes[0], options.get("ssl_mode")) != ("VERIFY_CA", "VERIFY_IDENTITY"):
            _set(options, "ssl_mode", modes[0])
    elif "VERIFY_CA" in flags:
        options.setdefault("ssl_mode", "REQUIRED")
    return options


def _set(options: dict[str, Any], name: str, value: Any) -> None:
    if options.setdefault(name, value) != value:
        raise _disagreement(name)


def _disagreement(name: str) -> InvalidInput:
    return InvalidInput(
        f"The database URL or `connect_args` sets `{name}` in two ways that disagree. Remove one."
    )


def with_tls_mode(arguments: dict[str, Any]) -> dict[str, Any]:
    """PyMySQL's arguments, for the `ssl_mode` that it does not know."""
    arguments = {name: value for name, value in arguments.items() if value is not None or "ssl" not in name}
    # `connect_args` may speak of TLS beside the URL, and in any of the same ways.
    wishes = {name: arguments.pop(name) for name in arguments.keys() & {"ssl_mode", *_PYMYSQL_FLAGS}}
    mode, files = _for_mysql(wishes).get("ssl_mode"), arguments.get("ssl") or {}
    given = arguments.keys() & {"ssl_ca", "ssl_cert", "ssl_key"}
    if mode == "DISABLED":
        if files or given:
            raise _disagreement("ssl_mode")
        return arguments | {"ssl": None, "ssl_disabled": True}
    if isinstance(files, ssl.SSLContext):
        meets = {"VERIFY_CA": files.verify_mode != ssl.CERT_NONE, "VERIFY_IDENTITY": files.check_hostname}
        if given or not meets.get(str(mode), True):
            raise _disagreement("ssl")
        return arguments
    if mode in {None, "PREFERRED"} and not (files and given):
        return arguments
    files = files | {name.removeprefix("ssl_"): arguments.pop(name) for name in given}
    context = ssl.create_default_context(cafile=files.get("ca"), capath=files.get("capath"))
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # The certificates that MySQL makes would fail it.
    has_authority = not files.keys().isdisjoint(["ca", "capath"])
    # Without a mode, PyMySQL checks the name whenever it is given an authority.
    context.check_hostname = mode == "VERIFY_IDENTITY" or files.get(
        "check_hostname", has_authority and not mode
    )
    if not (has_authority or context.check_hostname or mode == "VERIFY_CA"):
        context.verify_mode = ssl.CERT_NONE
    if "cert" in files:
        context.load_cert_chain(files["cert"], files.get("key"), arguments.pop("ssl_key_password", None))
    if "cipher" in files:
        context.set_ciphers(files["cipher"])
    return arguments | {"ssl": context}
