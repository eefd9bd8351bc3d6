"""The commands and examples of the release's manual run unchanged."""

import pytest

from tests.support import manual
from tests.support.command import ROOT

PAGES = sorted((ROOT / "tests/fixtures/release-0.1.0/programs").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(manual.runs, PAGES)], ids=lambda page: page.stem)
def test_commands_run(cli, page):
    manual.run_commands(cli, page)
    assert list(cli.home.rglob("metrics.json"))


@pytest.mark.parametrize("page", [*filter(manual.examples, PAGES)], ids=lambda page: page.stem)
def test_examples_run(cli, page):
    assert len(manual.run_examples(cli, page)) > 2
