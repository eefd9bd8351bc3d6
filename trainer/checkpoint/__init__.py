"""Files of tensors and plain data that remember their devices."""

from trainer.checkpoint.storage import load_checkpoint, save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
