"""The public data sets, laid out as the shipped experiments expect them."""

from pathlib import Path

ABALONE_TRAINING_ROWS = 3133


def prepare(source, target):
    """Link the files of `source` into `target`, and add the three that have to be derived."""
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
    return target
