"""Writes the exported files, and checks what they compute before they get their names."""

import contextlib
import io
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.errors import ConfigError
from trainer.export.failures import naming_the_layer
from trainer.export.to_onnx import write_onnx
from trainer.export.tracing import Scorer, named_inputs, trace
from trainer.utils.output import PARTIAL, writing

ONNX, PROGRAM, ENCODING = "model.onnx", "model.pt2", "encoding.json"
TOLERANCE = 1e-4  # Of the largest score, or of 1 if that is more.
_LOGGERS = "torch.onnx", "torch.export", "torch._export", "torch.fx", "onnxscript", "onnx_ir"


@torch.no_grad()
def write_files(
    folder: Path, scorer: Scorer, batches: Sequence[Any], encoding: Mapping[str, Any]
) -> float:
    """Export by the first batch, and return the largest error of any score in all the batches."""
    expected = [scorer.scores(batch) for batch in batches]
    if not isinstance(expected[0], Tensor):
        raise ConfigError(
            f"{type(scorer.task).__name__}.predict gives a {type(expected[0]).__name__}, which "
            "cannot be exported; return one tensor of scores"
        )
    # A large ONNX model names the file of its weights, so it is written under its final name.
    with writing(folder), tempfile.TemporaryDirectory(PARTIAL, ".export", folder) as name, _quiet():
        scratch = Path(name)
        errors = [
            _error(file, *pair)
            for file, scores in _write_models(scratch, scorer, batches).items()
            for pair in zip(scores, expected, strict=True)
        ]
        text = json.dumps(encoding, default=lambda tensor: tensor.tolist(), allow_nan=False)
        (scratch / ENCODING).write_text(text + "\n", encoding="utf-8")
        for path in list(scratch.iterdir()):
            path.replace(folder / path.name)
    return max(errors)


def _write_models(
    folder: Path, scorer: Scorer, batches: Sequence[Any]
) -> dict[str, list[np.ndarray]]:
    """Write both models, and return the scores that each gives once it is read back."""
    program, inputs = trace(scorer, batches[0]), list(map(named_inputs, batches))
    with naming_the_layer(scorer) as layers:
        torch.export.save(program, folder / PROGRAM)
        module = torch.export.load(folder / PROGRAM).module()
        session = write_onnx(folder / ONNX, program, list(inputs[0]), layers)
        arrays = [{name: part.numpy(force=True) for name, part in x.items()} for x in inputs]
        return {
            PROGRAM: [module(*x.values()).numpy(force=True) for x in inputs],
            ONNX: [session.run(None, x)[0] for x in arrays],
        }


def _error(file: str, found: np.ndarray, scores: Tensor) -> float:
    expected = scores.double().numpy(force=True)
    problem = f"has scores of shape {list(found.shape)}, and the run {list(expected.shape)}"
    if found.shape == expected.shape:
        is_finite = np.isfinite(expected)
        allowed = TOLERANCE * abs(expected[is_finite]).max(initial=1)
        error = float(abs(found[is_finite] - expected[is_finite]).max(initial=0))
        if np.allclose(found, expected, rtol=0, atol=allowed, equal_nan=True):
            return error
        problem = f"differs from the run's scores by {error:.3g}"
    raise ConfigError(
        f"on a batch of {len(expected)} row(s), {file} {problem}, so nothing was exported. In eval "
        "mode the model must draw no random numbers, keep no state, and not branch on sizes."
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide what the exporters say of their own insides. The check shows whether they succeeded."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
