import os
from pathlib import Path

import pytest
import torch

torch.set_num_threads(1)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpus"):
        if torch.cuda.device_count() < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} real GPUs")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public data sets."""
    if not (folder := os.environ.get("TRAINER_TEST_DATA")):
        pytest.skip("TRAINER_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture
def sim():
    """Two simulated GPUs."""
    from trainer import simulate

    with simulate(2) as simulation:
        yield simulation
