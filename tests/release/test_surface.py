"""Names, signatures, config keys and output files can grow, but never shrink or change."""

import json

import pytest

from tests.release import surface
from tests.support.command import ROOT

RELEASED = json.loads((ROOT / "tests/fixtures/release-0.1.0/surface.json").read_text())


def breaks(old, new):
    """The parameters of `new` that a call written for `old` would trip over."""
    positional = [each for each in old if each.startswith("positional")]
    moved = [each for each, now in zip(positional, new, strict=False) if each != now]
    lost = [each for each in old if each not in new]
    required = [each for each in new if each not in old and "=" not in each and "var_" not in each]
    return moved + lost + required


def test_the_comparison_notices_each_kind_of_break():
    a, b = "positional_or_keyword a", "positional_or_keyword b=1"
    assert not breaks([a], [a, b])
    assert breaks([a, b], [a]) and breaks([a, b], [b, a]) and breaks([b], [b, "keyword_only c"])
    assert breaks([b], ["positional_or_keyword b=2"])


def test_names_and_signatures():
    now = surface.signatures()
    assert RELEASED["signatures"].keys() - now.keys() == set()
    broken = {name: breaks(old, now[name]) for name, old in RELEASED["signatures"].items() if old}
    assert {name: faults for name, faults in broken.items() if faults} == {}


@pytest.mark.parametrize("file", RELEASED["config_keys"])
def test_config_keys(file):
    assert set(RELEASED["config_keys"][file]) <= set(surface.config_keys()[file])


def test_output_files(cli):
    cli.has_plots = True
    for name, arguments in surface.COMMANDS.items():
        cli(*arguments, folder=name)
        written = surface.output_files(cli.home / name)
        for file, keys in RELEASED["outputs"][name].items():
            assert set(keys) <= set(written[file]), file
            if file.endswith(".csv"):
                assert [column for column in written[file] if column in keys] == keys
