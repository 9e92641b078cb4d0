"""Options that several commands share, and the flags that are made from the settings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import click

from backfill_dagster.errors import InvalidInput
from backfill_dagster.params.ids import MAX_TEXT_BYTES
from backfill_dagster.settings import GUARD_SETTINGS, LaunchSettings, checked

NEW_RUN_ONLY = {"dry_run", "samples", "resume", "fresh", "force", "shards"}
_METAVARS = {"backoff": "SECONDS[,...]", "retry_until": "TIME"}

tenant = click.option("--tenant", help="The tenant, for a backfill that has them.")
params = click.option(
    "--param", "pairs", metavar="KEY=VALUE", multiple=True, help="A parameter; @FILE reads the value."
)
all_tenants = click.option("--all-tenants", is_flag=True, help="Every tenant, one after another.")
keys = click.option("--key", "keys", metavar="KEY", multiple=True, help="A row's key as listed. Repeatable.")
queue = click.option("--queue", is_flag=True, help="Store a request for Dagster's daemon, and return.")
yes = click.option("--yes", "-y", is_flag=True, help="Do not ask before changing a production database.")


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def settings[Command: Callable[..., Any]](without: Collection[str] = ()) -> Callable[[Command], Command]:
    """A flag for each setting. None has a default, so that a class's own value holds unless one is given."""

    def add_flags(command: Command) -> Command:
        for name, field in reversed(LaunchSettings.model_fields.items()):
            if name in GUARD_SETTINGS or name in without:
                continue
            described = str(field.description)
            if field.annotation is bool:
                option = click.option(flag_of(name), is_flag=True, default=None, help=described)
            else:
                default = ",".join(map(str, field.default)) if name == "backoff" else field.default
                described += "" if default is None else f" Default: {default}."
                option = click.option(flag_of(name), metavar=_METAVARS.get(name, "N"), help=described)
            command = option(command)
        return command

    return add_flags


def read_settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were given, validated and as JSON values."""
    given = {name: value for name, value in flags.items() if value is not None}
    if "," in given.get("backoff", ""):
        given["backoff"] = [seconds.strip() for seconds in given["backoff"].strip("[]").split(",")]
    try:
        return checked(LaunchSettings, given, "").model_dump(mode="json", include=set(given))
    except InvalidInput as error:
        problems = (f"{flag_of(name)}: {why}" if name in given else why for name, why in error.fields.items())
        raise InvalidInput(f"{'; '.join(problems)}.", error.fields) from None


def read_params(pairs: Sequence[str]) -> dict[str, str | bytes]:
    """`key=value` and `key=@file`. A value may be a secret, so no message repeats it."""
    params: dict[str, str | bytes] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise InvalidInput("--param takes KEY=VALUE or KEY=@FILE, with no space around the =.")
        if key in params:
            raise InvalidInput(f"--param {key} is given twice. Give it once, with all of its value.")
        from_file = value.startswith("@") and not value.startswith("@@")
        params[key] = _read_file(key, value[1:]) if from_file else value.removeprefix("@")
    return params


def _read_file(key: str, path: str) -> bytes:
    try:
        with click.open_file(path, "rb") as file:
            return bytes(file.read(MAX_TEXT_BYTES + 1))  # enough for validation to see that it is too large
    except OSError as error:
        raise InvalidInput(
            f"--param {key}: cannot read {path!r} ({error.strerror}). Check the path, or write @@ for a "
            "value that starts with @."
        ) from None
