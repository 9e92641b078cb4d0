"""Answer smtplib as a willing server would."""

from dataclasses import dataclass
from typing import Any

from .hooks import Hook, Patch
from .interceptor import Interceptor, do_nothing

Reply = tuple[int, bytes]

_READY = (220, b"Ready")
_ACCEPTED = (250, b"OK")
_SEND_THE_MESSAGE = (354, b"Go ahead")
_REPLIES = {
    b"EHLO": (250, b"dry-run\nAUTH PLAIN LOGIN\nSTARTTLS\nSMTPUTF8\n8BITMIME"),
    b"AUTH": (235, b"Authenticated"),
    b"DATA": _SEND_THE_MESSAGE,
    b"QUIT": (221, b"Bye"),
}
_REPLIES[b"LHLO"] = _REPLIES[b"EHLO"]


@dataclass
class _Conversation:
    host: str
    reply: Reply = _READY


class _Conversations(dict[Any, _Conversation]):
    """By client."""


def _conversation(interceptor: Interceptor, client: Any) -> _Conversation:
    conversations = interceptor.state(_Conversations)
    if client not in conversations:
        conversations[client] = _Conversation(getattr(client, "_host", ""))
        # What the stand-in says about itself must not be believed of the real server afterwards.
        for name in ("helo_resp", "ehlo_resp", "esmtp_features", "does_esmtp"):
            interceptor.on_close.callback(setattr, client, name, getattr(client, name))
    return conversations[client]


def _connect(
    interceptor: Interceptor, _original: object, client: Any, host: str = "localhost", *_: Any, **__: Any
) -> Reply:
    _conversation(interceptor, client).host = host
    return _READY


def _send(interceptor: Interceptor, _original: object, client: Any, data: str | bytes) -> None:
    conversation = _conversation(interceptor, client)
    if conversation.reply == _SEND_THE_MESSAGE:
        interceptor.record("mail", conversation.host, stood_in=True)
        conversation.reply = _ACCEPTED
    else:
        verb = data[:4].encode() if isinstance(data, str) else data[:4]
        conversation.reply = _REPLIES.get(verb.upper(), _ACCEPTED)


HOOKS: list[Hook] = [
    Patch("smtplib", "SMTP", "connect", _connect),
    Patch("smtplib", "LMTP", "connect", _connect),
    Patch("smtplib", "SMTP", "send", _send),
    Patch(
        "smtplib", "SMTP", "getreply", lambda interceptor, _, client: _conversation(interceptor, client).reply
    ),
    Patch("smtplib", "SMTP", "starttls", lambda *_, **__: _READY),
    Patch("smtplib", "SMTP", "close", do_nothing),
]
