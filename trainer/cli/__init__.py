"""`python -m trainer`."""

from trainer.cli.entry import main

__all__ = ["main"]
