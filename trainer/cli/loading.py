"""Importing torch without the garbage collector, which would only walk it again and again."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def loading_torch() -> Iterator[None]:
    """What exists by the end of this is never collected, not even at exit.

    So it holds only for torch's first import, which comes before the user's models and callbacks.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
