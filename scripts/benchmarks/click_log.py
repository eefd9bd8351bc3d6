"""A made-up log in the shape of Criteo's: a label, 13 counts and 26 hexadecimal categories."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

# The distinct values of each category in the 45 million rows of Criteo's challenge of 2014.
CARDINALITIES = [
    *(1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194),
    *(27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572),
]
COUNTS = [f"I{number}" for number in range(1, 14)]
CATEGORIES = [f"C{number}" for number in range(1, 27)]
_BLOCK_ROWS = 200_000
_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


def zipf(random: np.random.Generator, values: int, rows: int) -> np.ndarray:
    """From 0, with chances in inverse proportion to the rank."""
    return ((values + 1) ** random.random(rows)).astype(np.int64) - 1


def write_log(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    options = pa.csv.WriteOptions(include_header=False, quoting_style="none")
    with path.open("wb") as file:
        file.write(",".join(["Label", *COUNTS, *CATEGORIES]).encode() + b"\n")
        for start in range(0, rows, _BLOCK_ROWS):
            pa.csv.write_csv(_block(random, min(_BLOCK_ROWS, rows - start)), file, options)


def _block(random: np.random.Generator, rows: int) -> pa.Table:
    columns = {"Label": pa.array((random.random(rows) < 0.25).astype(np.int8))}
    for number, name in enumerate(COUNTS):
        counts = random.lognormal(1 + number % 5, 1.5, rows).astype(np.int64)
        columns[name] = pa.array(counts, mask=random.random(rows) < number % 4 * 0.15)
    for number, (name, values) in enumerate(zip(CATEGORIES, CARDINALITIES, strict=True)):
        codes = (zipf(random, values, rows) + number) * 2_654_435_761 % 2**32
        digits = _DIGITS[codes[:, None] >> np.arange(28, -4, -4) & 15].view("S8").ravel()
        is_missing = random.random(rows) < (number % 5 == 3) * 0.4
        columns[name] = pa.array(digits, mask=is_missing).cast(pa.string())
    return pa.table(columns)
