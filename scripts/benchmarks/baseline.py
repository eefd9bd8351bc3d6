"""Another checkout's trainer beside this one's, so that the two can take turns in one process."""

import importlib
import re
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from benchmarks.peers import Ours
from benchmarks.workload import Cell

_NAME = "baseline_trainer"
_IMPORT = re.compile(r"^(\s*from )trainer\b", re.MULTILINE)
_scratch = tempfile.TemporaryDirectory()


def import_trainer(checkout: str) -> ModuleType:
    """A copy of its package, under another name."""
    source = Path(checkout, "trainer")
    if not source.is_dir():
        raise SystemExit(f"{checkout} has no trainer folder; give a checkout of this project")
    for path in source.rglob("*.py"):
        copy = Path(_scratch.name, _NAME, path.relative_to(source))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(_IMPORT.sub(rf"\g<1>{_NAME}", path.read_text()))
    sys.path.append(_scratch.name)
    return importlib.import_module(_NAME)


class Baseline(Ours):
    def __init__(self, package: ModuleType, cell: Cell) -> None:
        self.package = package
        super().__init__(cell)
