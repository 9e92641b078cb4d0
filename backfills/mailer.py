"""A Dagster resource for the receipts example."""

import smtplib
from contextlib import closing
from email.message import EmailMessage

import dagster as dg

from backfill_dagster import NotPerformed


class Mailer(dg.ConfigurableResource[None]):
    """Sends mail through `server`, given as host:port. Without one it prints what it would send."""

    server: str | None = None

    def send(self, *, to: str, subject: str, body: str, key: str) -> None:
        if not self.server:
            print(f"No mail server is set, so this is not sent to {to!r}: {subject}")
            return
        message = EmailMessage()
        message["From"], message["To"], message["Subject"] = "shop@example.com", to, subject
        message["Message-ID"] = f"<{key}@example.com>"
        message.set_content(body)
        try:
            connection = smtplib.SMTP(self.server, timeout=30)
        except OSError as error:
            # Nothing has left yet. After this point an error leaves the row in doubt.
            raise NotPerformed(f"The mail server did not answer: {error}") from error
        with closing(connection):
            connection.send_message(message)
