"""Error texts. Each stands alone, with no traceback: what happened, where, and the repair."""

import linecache
from collections.abc import Iterable

from trainer.errors import PlacementError
from trainer.simulation.core.origins import current_line


class HostOnlyError(PlacementError, TypeError):
    """A GPU tensor was read by the host. CUDA raises a TypeError, and some callers catch that."""


class NotSimulatedError(PlacementError, NotImplementedError):
    """A part of CUDA that the simulation has no model of."""


class NoKernelError(PlacementError, NotImplementedError):
    """An operator, or a dtype of one, that CUDA lacks."""


def explain(problem: str, repair: str, details: Iterable[str] = ()) -> str:
    lines = [problem]
    if line := current_line():
        lines.append(f"  at {line}")
        if source := linecache.getline(line.file, line.number).strip():
            lines.append(f"    {source}")
    return "\n".join([*lines, *(f"  {detail}" for detail in details), repair])


def not_simulated(what: str, repair: str = "Skip it in a rehearsal.") -> NotSimulatedError:
    return NotSimulatedError(explain(f"{what} is not simulated.", repair))
