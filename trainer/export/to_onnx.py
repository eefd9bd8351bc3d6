"""Converts a traced program to ONNX, and opens the result in ONNX Runtime."""

import ast
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnxscript import opset18
from torch.export import ExportedProgram

_SCOPES = "pkg.torch.onnx.name_scopes"  # The paths of a node's layers, and then its own name.


def write_onnx(
    path: Path, program: ExportedProgram, names: list[str], layers: dict[str, str]
) -> onnxruntime.InferenceSession:
    """Write the model, with `names` for its inputs. `layers` gets the layer of each node."""
    converted = torch.onnx.export(
        program,
        input_names=names,
        output_names=["scores"],
        opset_version=opset18.version,
        custom_translation_table={torch.ops.aten.squeeze.dim: _squeeze},
        verbose=False,
    )
    assert converted is not None
    for node in converted.model.graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get(_SCOPES, "[]"))
        if node.name and len(scopes) > 1:
            layers[node.name] = scopes[-2]
        node.metadata_props.clear()  # They hold tracebacks, with the paths of the user's files.
    converted.save(path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _squeeze(self: Any, dim: int) -> Any:
    """Leave a dimension that is not 1 as it is, as torch does. ONNX's Squeeze would refuse it."""
    is_one = len(self.shape) > 0 and self.shape[dim] == 1
    axes: Any = [dim]
    return opset18.Squeeze(self, axes) if is_one else opset18.Identity(self)
