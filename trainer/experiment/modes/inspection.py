"""`mode=inspect`: what a checkpoint holds. It builds nothing and needs no device."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from trainer.checkpoint.folder import best_file
from trainer.checkpoint.storage import map_divided, read_on_host
from trainer.experiment.stored import escaped
from trainer.placement import tensors_in
from trainer.reporting.tables import show_table


def inspect_checkpoint(path: Path) -> None:
    file = best_file(path)
    content, records = read_on_host(file)
    if "config" in content:
        print(OmegaConf.to_yaml(escaped(content["config"])))
    rows = [
        _row(record["path"], tensor, record["device"])
        for record, tensor in zip(records, tensors_in(content), strict=True)
    ]
    map_divided(
        lambda saved, path: rows.append(_row(path, saved, f"{saved.shares.ranks} ranks")), content
    )
    show_table(rows)
    print(f"{file}: step {content.get('step', 'unknown')}")
    if history := content.get("progress", {}).get("history"):
        print("Latest evaluation:")
        show_table(history[-1:])


def _row(path: str, tensor: Any, device: str) -> dict[str, str]:
    return {
        "tensor": path.lstrip("/"),
        "shape": str(list(tensor.shape)),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "device": device,
    }
