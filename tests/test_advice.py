import pytest

from backfill_dagster.advice import Advice, NextStep, for_terminal
from backfill_dagster.console.formats import for_console
from backfill_dagster.orchestration.reporting import for_dagster


@pytest.mark.parametrize("wording", [for_terminal, for_dagster, for_console])
def test_every_interface_has_a_sentence_of_its_own_for_every_step(wording):
    sentences = {wording(Advice(step, "bump", "acme")) for step in NextStep}
    assert len(sentences) == len(NextStep)
    assert all(sentence[0].isupper() and sentence.endswith(".") for sentence in sentences)


def test_a_command_quotes_its_tenant():
    advice = Advice(NextStep.RESUME, "bump", "a b")
    assert for_terminal(advice) == "Continue it with `backfill resume bump --tenant 'a b'`."
