"""Write the simulation's table of CUDA's kernels, from what a CUDA build of torch says of itself.

It needs no GPU, but expecttest and readelf. Run it on the oldest supported release and then on the
newest: what only CUDA has is kept from both, and the rest comes from the last.
"""

import contextlib
import itertools
import json
import re
import subprocess
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

from trainer import simulate
from trainer.simulation.core.tags import tensors_in
from trainer.simulation.dispatch.rules import operator
from trainer.simulation.kernels import support

SAMPLES = 3
NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex32 complex64"
DTYPES = [getattr(torch, name) for name in [*NAMES.split(), "complex128"]]
Pair = tuple[str, str]  # An operator and a dtype.


class Trace(TorchDispatchMode):
    """Notes each operator's dtype. One that the CPU lacks is computed in a wider type."""

    def __init__(self) -> None:
        super().__init__()
        self.ran: set[Pair] = set()
        self.widened: set[Pair] = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        op, kwargs = operator(func), kwargs or {}
        first = next(tensors_in(args), None)
        if first is None or not first.numel() or not op.launches:
            return func(*args, **kwargs)
        pair = support.pair(op, first)
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if not re.search("implemented|support", str(error)):
                raise
            result = support.widened(op, first.dtype, func, args, kwargs)
            self.widened.add(pair)
        self.ran.add(pair)
        return result


def trace(info, dtype: torch.dtype, samples: int) -> Trace:
    has_backward = dtype in info.supported_backward_dtypes("cuda")
    mode = Trace()
    with contextlib.suppress(Exception):  # Not every sample can be made or run on the CPU.
        for sample in itertools.islice(info.sample_inputs("cpu", dtype, has_backward), samples):
            with mode, contextlib.suppress(RuntimeError):
                result = info(sample.input, *sample.args, **sample.kwargs)
                if output := [each for each in tensors_in([result]) if each.requires_grad]:
                    output[0].backward(torch.ones_like(output[0]))
    return mode


def by_dtype() -> tuple[set[Pair], set[Pair]]:
    """What CUDA lacks and what only it has, by `op_db`, which torch checks on real GPUs."""
    with simulate(1):  # Some entries ask which GPU there is.
        from torch.testing._internal.common_methods_invocations import op_db
    both, suspects, only = set(), set(), set()
    for info, dtype in itertools.product(op_db, DTYPES):
        if dtype in info.supported_dtypes("cuda"):
            is_shared = dtype in info.supported_dtypes("cpu")
            mode = trace(info, dtype, SAMPLES if is_shared else 10 * SAMPLES)
            both |= mode.ran
            only |= mode.widened
        elif dtype in info.supported_dtypes("cpu") and dtype != torch.complex32:  # A patchy list.
            ran = trace(info, dtype, 10 * SAMPLES).ran
            suspects |= {pair for pair in ran if f"torch.{pair[1]}" == str(dtype)}
    # A function fails for the sake of those of its operators that no working one uses.
    return suspects - both, only


def by_operator() -> tuple[list[str], list[str]]:
    """The operators that have a kernel for only the CPU, and for only CUDA."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {each["func"].split("(")[0]: each for each in yaml.safe_load(path.read_text())}
    sides = defaultdict(list)
    for name, entry in entries.items():
        entry = entries[entry.get("structured_delegate", name)]
        keys = " ".join(entry.get("dispatch", ()))
        if "Composite" not in keys and "ufunc_inner_loop" not in entry:
            sides["CPU" in keys, "CUDA" in keys].append(name)
    return sorted(sides[True, False]), sorted(sides[False, True])


def alerts() -> list[str]:
    """What each call of `alertNotDeterministic` in the CUDA library names.

    The list in `use_deterministic_algorithms`'s docstring is older than the code.
    """
    library = Path(torch.__file__).parent / "lib/libtorch_cuda.so"
    data = np.memmap(library, np.uint8, "r")
    listing = subprocess.check_output(["readelf", "-SrW", library], text=True)
    found = re.findall(r"\] (\S+)\s+PROGBITS\s+(\w+) (\w+) (\w+)", listing)
    sections = {name: [int(number, 16) for number in numbers] for name, *numbers in found}

    def references(section: str, opcode: bytes, targets: list[int]) -> list[int]:
        address, offset, size = sections[section]
        code = data[offset : offset + size]
        starts = np.flatnonzero(code[:-8] == opcode[0])
        starts = starts[code[starts + len(opcode) - 1] == opcode[-1]]
        distances = code[starts[:, None] + len(opcode) + np.arange(4)].view("<i4")[:, 0]
        return list(
            address + starts[np.isin(address + starts + len(opcode) + 4 + distances, targets)]
        )

    def read(section: str, address: int, size: int) -> bytes:
        start, offset, length = sections[section]
        is_inside = start <= address < start + length
        return bytes(data[address - start + offset :][:size]) if is_inside else b""

    slots = [int(slot, 16) for slot in re.findall(r"(?m)^(\w+) .*alertNotDeterministic", listing)]
    names = set()
    for call in references(".text", b"\xe8", references(".plt", b"\xff\x25", slots)):
        start = call - 80
        loads = re.finditer(rb"(?s)(?=[\x48\x4c]\x8d.(....))", read(".text", start, 80))  # lea
        places = [
            start + m.start() + 7 + int.from_bytes(m[1], "little", signed=True) for m in loads
        ]
        texts = [read(".rodata", place, 80).split(b"\0")[0] for place in places]
        names.update([text.decode() for text in texts if re.fullmatch(rb"[\w ]{8,}", text)][-1:])
    return sorted(names)


def grouped(pairs: set[Pair]) -> dict[str, str]:
    groups = itertools.groupby(sorted(pairs), key=lambda pair: pair[0])
    return {name: " ".join(dtype for _, dtype in group) for name, group in groups}


def main() -> None:
    warnings.simplefilter("ignore")
    lacking, only = by_dtype()
    cpu_operators, cuda_operators = by_operator()
    table = {
        "torch": torch.__version__,
        "cpu_dtypes": grouped(lacking),
        "cuda_dtypes": grouped(only | support.CUDA_DTYPES),
        "cpu_operators": cpu_operators,
        "cuda_operators": cuda_operators,
        "nondeterministic": sorted({*alerts(), *support.TABLE["nondeterministic"]}),
    }
    support.TABLE_FILE.write_text(json.dumps(table, indent=1) + "\n")


if __name__ == "__main__":
    main()
