"""The public data sets, laid out as the shipped experiments expect them."""

import itertools
from pathlib import Path

ABALONE_TRAINING_ROWS = 3133


def prepare(source, target):
    """Link the files of `source` into `target`, and add those that have to be derived."""
    source, target = Path(source).resolve(), Path(target).resolve()
    for path in source.glob("*/*"):
        link = target / path.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)

    rows = (source / "abalone/abalone_8d_train.libsvm").read_text().splitlines(keepends=True)
    (target / "abalone/train.libsvm").write_text("".join(rows[:ABALONE_TRAINING_ROWS]))
    (target / "abalone/test.libsvm").write_text("".join(rows[ABALONE_TRAINING_ROWS:]))
    # The test file opens with a remark, and its labels end in a full stop that training's lack.
    rows = (source / "adult/adult.test").read_text().splitlines()[1:]
    (target / "adult/adult.test.csv").write_text("".join(f"{row.rstrip('.')}\n" for row in rows))

    header, *rows = (source / "criteo_tiny/train.tiny.csv").read_text().splitlines(keepends=True)
    hold_out_every_fifth(rows, target / "criteo_tiny", "csv", header)
    rows = (source / "mq2008/S5.txt").read_text().splitlines(keepends=True)
    queries = itertools.groupby(rows, key=lambda row: row.split()[1])
    hold_out_every_fifth(["".join(lines) for _, lines in queries], target / "mq2008", "txt")
    return target


def hold_out_every_fifth(items: list[str], folder: Path, suffix: str, header: str = "") -> None:
    kept = (item for number, item in enumerate(items) if number % 5 != 4)
    (folder / f"train.{suffix}").write_text(header + "".join(kept))
    (folder / f"test.{suffix}").write_text(header + "".join(items[4::5]))
