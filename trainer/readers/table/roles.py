"""Each column's role: as the user gives it, or else as its cells suggest."""

import fnmatch
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.errors import ConfigError, suggest
from trainer.readers import options
from trainer.readers.table.cells import Table, Training, list_columns, loose
from trainer.readers.table.inference import Column

log = logging.getLogger("trainer")
ROLES = ("numeric", "log", "buckets", "categorical", "id", "multi", "text", "ignore")


class Roles:
    def __init__(self, lists: Mapping[str, Sequence[str] | None], patterns: Any) -> None:
        self.lists = {role: options.names(role, names) for role, names in lists.items()}
        # The columns that lists name for use. If there are any, no role is inferred.
        self.listed = [n for role, names in self.lists.items() if role != "ignore" for n in names]
        if not isinstance(patterns or {}, Mapping):
            raise ConfigError(
                f"data.roles is {patterns!r}; give columns and their roles, as in "
                "'data.roles={user_id:categorical}'"
            )
        self.patterns = {str(pattern): role for pattern, role in (patterns or {}).items()}
        for pattern, role in self.patterns.items():
            if role not in ROLES:
                raise ConfigError(f"data.roles.{pattern} is {role!r}. {suggest(str(role), ROLES)}")

    def assign(
        self, training: Training, keyed: Mapping[str, str], group: str, decimal: str
    ) -> dict[str, list[str]]:
        """The columns of each role. The `keyed` ones have none, and `group` only if it is given."""
        table = training.table
        roles = {role: list(self.lists.get(role, ())) for role in ROLES}
        others = self._unlisted(table, keyed)
        given = self._match(table, others)
        inferred: dict[str, list[str]] = {role: [] for role in ROLES}
        for name in others:
            role = given.get(name)
            if role is None and group and loose(name) == loose(group):
                continue
            if role is None:
                role = "ignore"
                if name and not self.listed:  # A column with no name is usually row numbers.
                    role = Column(training, name, decimal).infer_role()
                inferred[role].append(name)
            roles[role].append(name)
        self._tell(table, inferred)
        return roles

    def _unlisted(self, table: Table, keyed: Mapping[str, str]) -> list[str]:
        first, taken = table.parts[0], dict[int, str]()
        for key, names in ({key: [name] for key, name in keyed.items()} | self.lists).items():
            for name in names:
                if (at := first.position(name)) in taken:
                    raise ConfigError(
                        f"data.{taken[at]} and data.{key} both name the column {name!r}; keep one"
                    )
                taken[at] = key
        return sorted((n for at, n in enumerate(first.header) if at not in taken), key=loose)

    def _match(self, table: Table, names: list[str]) -> dict[str, str]:
        """A column's own name wins over a pattern, and an earlier pattern over a later one."""
        by_name: dict[str, str] = {}
        by_pattern: dict[str, str] = {}
        for pattern, role in self.patterns.items():
            same = [name for name in names if name == pattern]
            same = same or [name for name in names if loose(name) == loose(pattern)]
            fitting = [n for n in names if n and fnmatch.fnmatchcase(n.lower(), pattern.lower())]
            if not same and not fitting:
                raise ConfigError(
                    f"data.roles: {pattern!r} fits no column of {table.name}, leaving aside the "
                    f"label, the weight and those in a list. {list_columns(table.parts[0].header)}"
                )
            by_name |= dict.fromkeys(same, role)
            by_pattern = dict.fromkeys(fitting, role) | by_pattern
        return by_pattern | by_name

    def _tell(self, table: Table, inferred: dict[str, list[str]]) -> None:
        unused = inferred.pop("ignore")
        if chosen := [f"'data.{role}=[{','.join(n)}]'" for role, n in inferred.items() if n]:
            log.info(f"{table.name}: no columns were listed, so using {' '.join(chosen)}")
        if unused:
            reason = "are in no list" if self.listed else "are empty, unnamed or unfit"
            log.info(f"{table.name}: the columns {unused} {reason}, and are not used")
