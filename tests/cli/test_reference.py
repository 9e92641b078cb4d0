import re

import click
import pytest

from backfill_dagster.cli import flags, main
from backfill_dagster.settings import GUARD_SETTINGS, LaunchSettings
from tests.cli.conftest import ROOT

REFERENCE = (ROOT / "docs/commands.md").read_text()


def options_of(command):
    return {name for option in command.params if isinstance(option, click.Option) for name in option.opts}


def test_the_reference_has_a_section_for_each_command_and_no_other():
    assert sorted(re.findall(r"^### `backfill ([a-z-]+)", REFERENCE, re.MULTILINE)) == sorted(main.commands)


def test_the_reference_names_every_option_and_no_other():
    offered = set().union(*map(options_of, [main, *main.commands.values()]), ["--help"])
    assert set(re.findall(r"(?<=[` \[])--?[a-z][a-z-]*", REFERENCE)) == offered


@pytest.mark.parametrize("setting", LaunchSettings.model_fields)
def test_every_setting_but_the_guards_is_a_flag(setting):
    assert (flags.flag_of(setting) in options_of(main.commands["run"])) == (setting not in GUARD_SETTINGS)
