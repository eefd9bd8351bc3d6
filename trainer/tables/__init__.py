"""Parameters that are read by rows, from lookup to update."""

from trainer.tables.layers import TableLayer, leave_table_behind, reads_by_rows, tables_in
from trainer.tables.product import product, scaled, sum_repeats
from trainer.tables.remote import RemoteTable
from trainer.tables.table import Deferring, Table

__all__ = [
    "Deferring",
    "RemoteTable",
    "Table",
    "TableLayer",
    "leave_table_behind",
    "product",
    "reads_by_rows",
    "scaled",
    "sum_repeats",
    "tables_in",
]
