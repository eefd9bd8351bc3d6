"""Simulated CUDA devices that compute real values on the CPU.

Every tensor stays an ordinary CPU tensor. Its simulated device is a tag on its *storage*, so
views, parameters, `.data =` and tensors saved for backward share it. A function mode answers
`.device`, `.to()` and `device=`; a dispatch mode checks each operator's operands and tags its
results; `patches` lists what else is replaced while a simulation runs.
"""

# In a rehearsal this import starts the simulation, which needs the modules below to be whole.
import torch  # noqa: F401

from trainer.simulation.core.ledger import Simulation
from trainer.simulation.lifecycle import simulate

__all__ = ["Simulation", "simulate"]
