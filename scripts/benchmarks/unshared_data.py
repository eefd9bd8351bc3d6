"""Frappe and MovieLens-100k as CSV files. Their terms forbid passing them on."""

from pathlib import Path

from benchmarks.public_data import hold_out_every_fifth

FRAPPE_FIELDS = "user,item,daytime,weekday,isweekend,homework,cost,weather,country,city"


def prepare_frappe(source: Path, target: Path) -> None:
    """In libFM's files, a row's n-th feature is of the n-th field."""
    target.mkdir()
    for theirs, ours in (("validation", "train"), ("test", "test")):
        lines = (source / f"frappe.{theirs}.libfm").read_text().splitlines()
        rows = (",".join(line.replace(":1", "").split()) for line in lines)
        (target / f"{ours}.csv").write_text("\n".join([f"label,{FRAPPE_FIELDS}", *rows]))


def prepare_movielens(source: Path, target: Path) -> None:
    target.mkdir()
    _, *lines = (source / "ml-100k.inter").read_text().splitlines()
    rows = [",".join(line.split()[:3]) + "\n" for line in lines]
    hold_out_every_fifth(rows, target, "csv", "user,item,rating\n")
