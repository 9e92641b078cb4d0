import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from backfill_dagster.settings import LaunchSettings, ThrottleSettings
from tests.support import engine_for

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = """
from sqlalchemy import orm

class Base(orm.DeclarativeBase):
    pass

class User(Base):
    __tablename__ = "users"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str]
    slug: orm.Mapped[str | None]
"""


def readme_block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1]


def run(command, folder, **variables):
    program, *arguments = shlex.split(command, comments=True)
    words = [Path(sys.executable).with_name(program), *arguments]
    result = subprocess.run(
        words, cwd=folder, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_the_readmes_commands_work(tmp_path):
    commands = re.findall(r"^\$ (backfill .*)", readme_block("console"), re.MULTILINE)
    assert "is done" in [run(command, tmp_path) for command in commands][-1]


def test_the_readmes_backfill_works(tmp_path, sqlite_url):
    (tmp_path / "myapp").mkdir()
    (tmp_path / "myapp" / "models.py").write_text(MODELS)
    (tmp_path / "readme.py").write_text(readme_block("python"))
    with engine_for(sqlite_url).connect() as connection:
        connection.exec_driver_sql("CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT, slug TEXT)")
        connection.exec_driver_sql("INSERT INTO users (name) VALUES ('A B')")
        connection.commit()
        run("dagster job execute -m readme -j user_slugs", tmp_path, DATABASE_URL=sqlite_url)
        assert connection.exec_driver_sql("SELECT slug FROM users").scalar() == "a-b"


def test_the_settings_reference_has_every_setting_and_its_description():
    page = (ROOT / "docs" / "settings.md").read_text()
    for name, field in (LaunchSettings.model_fields | ThrottleSettings.model_fields).items():
        assert re.search(rf"\| `{name}` \| .* \| {re.escape(field.description)} \|", page), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}
