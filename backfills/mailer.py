"""A Dagster resource for the receipts example."""

import smtplib
from contextlib import closing
from email.message import EmailMessage
from pathlib import Path

import dagster as dg

from backfill_dagster import NotPerformed, RetryLater

REST_SECONDS = 5


class Mailer(dg.ConfigurableResource[None]):
    """Sends mail through `server`, given as host:port. Without one it writes each message to `outbox`."""

    server: str | None = None
    outbox: str = "outbox"

    def send(self, *, to: str, subject: str, body: str, key: str) -> None:
        message = EmailMessage()
        message["From"], message["To"], message["Subject"] = "shop@example.com", to, subject
        message["Message-ID"] = f"<{key}@example.com>"
        message.set_content(body)
        if self.server:
            _deliver(self.server, message)
        else:
            file = Path(self.outbox, f"{key}.eml").resolve()
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(bytes(message))
            print(f"No mail server is set, so {subject!r} is in {file}")


def _deliver(server: str, message: EmailMessage) -> None:
    try:
        connection = smtplib.SMTP(server, timeout=30)
    except smtplib.SMTPConnectError as error:
        raise _refusal(error.smtp_code, error.smtp_error) from error
    except OSError as error:
        raise NotPerformed(f"The mail server did not answer: {error}") from error
    # A refusal says that nothing left. Any other error from here on leaves the row in doubt.
    with closing(connection):
        try:
            connection.send_message(message)
        except smtplib.SMTPRecipientsRefused as error:
            raise _refusal(*next(iter(error.recipients.values()))) from error
        except smtplib.SMTPResponseException as error:
            if not 400 <= error.smtp_code < 600:  # A garbled answer is no refusal.
                raise
            raise _refusal(error.smtp_code, error.smtp_error) from error


def _refusal(code: int, answer: bytes | str) -> Exception:
    text = answer.decode(errors="replace") if isinstance(answer, bytes) else answer
    words = f"The mail server answered {code} {text}"
    return RetryLater(REST_SECONDS, words) if 400 <= code < 500 else NotPerformed(words)
