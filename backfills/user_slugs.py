"""Python for each row: `backfill run user_slugs`."""

import re
import unicodedata
from typing import Any

import sqlalchemy as sa

from backfill_dagster import RowBackfill
from backfills.schema import User


class UserSlugs(RowBackfill):
    """Give every user a slug."""

    name = "user_slugs"

    def collection(self) -> sa.Select[Any]:
        return sa.select(User).where(User.slug.is_(None))

    def process(self, user: User) -> None:
        user.slug = slugify(user.name)


def slugify(name: str) -> str:
    unaccented = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return "-".join(re.findall(r"[a-z0-9]+", unaccented.lower()))
