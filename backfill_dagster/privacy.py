"""Keeps secrets and URL passwords out of any text that is stored or shown."""

import logging
import re
from collections.abc import Iterable, MutableMapping
from typing import Any

_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^\s]+(@)")
_PASSWORD_OPTION = re.compile(r"((?:password|passwd)=)[^\s&]+()", re.IGNORECASE)


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***").replace(repr(secret)[1:-1], "***")
    text = _PASSWORD_OPTION.sub(r"\1***", _URL_PASSWORD.sub(r"\1***\2", text))
    # No database stores a NUL or half a surrogate pair, and an error about one may quote it.
    return text.replace("\0", "\\0").encode(errors="backslashreplace").decode()


class ScrubbedLog(logging.LoggerAdapter[logging.Logger]):
    """The `self.log` of a backfill."""

    def __init__(self, logger: logging.Logger, secrets: list[str]) -> None:
        super().__init__(logger)
        self._secrets = secrets

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if self.isEnabledFor(level):
            record = logging.LogRecord("", level, "", 0, msg, args, None)
            super().log(level, scrub(record.getMessage(), self._secrets), **kwargs)

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        kwargs.pop("exc_info", None)  # a driver's exception quotes the row
        return msg, kwargs
