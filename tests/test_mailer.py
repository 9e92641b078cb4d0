import pytest
from aiosmtpd.controller import Controller

from backfill_dagster import NotPerformed, RetryLater
from backfills.mailer import Mailer
from tests.support.processes import free_port

LETTER = {"to": "ada@example.com", "subject": "Refund", "body": "On its way.", "key": "k1"}


@pytest.mark.parametrize("command", ["MAIL", "RCPT", "DATA"])
@pytest.mark.parametrize(("answer", "error"), [("451 busy", RetryLater), ("550 unknown", NotPerformed)])
def test_a_refusal_says_that_nothing_left(command, answer, error):
    async def refuse(*_):
        return answer

    handler = type("Handler", (), {f"handle_{command}": refuse})()
    server = Controller(handler, hostname="127.0.0.1", port=free_port(), server_hostname="test")
    server.start()
    try:
        with pytest.raises(error, match=answer):
            Mailer(server=f"127.0.0.1:{server.port}").send(**LETTER)
    finally:
        server.stop()


def test_without_a_server_the_message_is_kept_in_the_outbox(tmp_path):
    Mailer(outbox=str(tmp_path / "outbox")).send(**LETTER)
    assert "On its way." in (tmp_path / "outbox" / "k1.eml").read_text()
