"""submitit's local launcher hides the GPUs from its jobs. They get the command's own back."""

import json
import os

_VISIBLE, _KEPT = "CUDA_VISIBLE_DEVICES", "TRAINER_VISIBLE_DEVICES"


def remember() -> None:
    os.environ[_KEPT] = json.dumps(os.environ.get(_VISIBLE))


def restore(count: int | None) -> None:
    """With `hydra.launcher.gpus_per_node`, only the first `count` of them."""
    if os.environ.get("SUBMITIT_EXECUTOR") != "local" or _KEPT not in os.environ:
        return
    visible = json.loads(os.environ[_KEPT])
    if visible is not None:
        os.environ[_VISIBLE] = ",".join(visible.split(",")[:count])
    elif count is None:
        os.environ.pop(_VISIBLE, None)
