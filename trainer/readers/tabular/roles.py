"""Gives each column a role, as the user states it or its cells suggest, and an encoder for it."""

import fnmatch
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainer.errors import ConfigError, suggest
from trainer.readers import options
from trainer.readers.tabular.cells import Frame, Training, list_columns, loose
from trainer.readers.tabular.encoding import Encoding
from trainer.readers.tabular.inference import Column
from trainer.readers.tabular.numbers import Buckets, Numeric, Vector
from trainer.readers.tabular.terms import Analyzer, new_terms

log = logging.getLogger("trainer")

ROLES = ("numeric", "log", "buckets", "vector", "categorical", "id", "multi", "text", "ignore")
MAX_NGRAM = 10


class Roles:
    def __init__(
        self,
        lists: Mapping[str, Sequence[str] | None],
        patterns: Any,
        ngrams: int,
        char_ngrams: Sequence[int] | None,
        list_separator: str | None,
        averages_lists: bool,
    ) -> None:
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
        self._of_text = _text_analyzers(ngrams, char_ngrams)
        self._list_separator = options.character("list_separator", list_separator)
        self._averages = averages_lists

    def add_encoders(
        self, encoding: Encoding, training: Training, keyed: Mapping[str, str], group: str
    ) -> None:
        """Add the encoders. `keyed` columns get none, and `group` only if it is given a role."""
        sampled = functools.cache(functools.partial(Column, training))
        roles = self._assign(training.frame, sampled, keyed, group)
        encoding.numbers += [Numeric(name) for name in roles["numeric"]]
        encoding.numbers += [Numeric(name, is_log=True) for name in roles["log"]]
        encoding.buckets += map(Buckets, roles["buckets"])
        encoding.vectors += map(Vector, roles["vector"])
        encoding.terms += [new_terms(name, Analyzer("category")) for name in roles["categorical"]]
        for name in roles["id"]:
            digits = sampled(name).padded_width()
            encoding.terms.append(new_terms(name, Analyzer("id", digits=digits)))
        for name in roles["multi"]:
            column = sampled(name)
            separator = self._list_separator or column.list_separator()
            keeps_case = column.lists_identifiers(separator)
            analyzer = Analyzer(
                "multi", separator=separator, keeps_case=keeps_case, averages=self._averages
            )
            encoding.terms.append(new_terms(name, analyzer))
        for name in roles["text"]:
            analyzers = self._of_text
            if analyzers[-1].name != "char_wb" and sampled(name).is_unspaced():
                reason = f"the text in {name!r} has no spaces between its words"
                log.info(f"{training.frame.name}: {reason}, so it gets 'data.char_ngrams=[1,3]'")
                analyzers = [*analyzers, Analyzer("char_wb", (1, 3))]
            encoding.terms += [new_terms(name, analyzer) for analyzer in analyzers]

    def _assign(
        self, frame: Frame, sampled: Callable[[str], Column], keyed: Mapping[str, str], group: str
    ) -> dict[str, list[str]]:
        roles = {role: list(self.lists.get(role, ())) for role in ROLES}
        others = self._unlisted(frame, keyed)
        given = self._match(frame, others)
        inferred: dict[str, list[str]] = {role: [] for role in ROLES}
        for name in others:
            role = given.get(name)
            if role is None and group and loose(name) == loose(group):
                continue
            if role is None:
                # A column with no name is usually row numbers.
                is_unused = not name or self.listed or _is_one_folder(frame, name)
                role = "ignore" if is_unused else sampled(name).infer_role(keyed["label"])
                inferred[role].append(name)
            roles[role].append(name)
        unused = inferred.pop("ignore")
        if late := {n for part in frame.parts for n in part.header if not frame.first.has(n)}:
            log.warning(
                f"{frame.first.path} lacks the later files' {sorted(late)}, which go unused"
            )
        if chosen := [_as_key(role, names) for role, names in inferred.items() if names]:
            log.info(f"{frame.name}: no columns were listed, so using {' '.join(chosen)}")
        if unused:
            log.info(f"{frame.name}: the columns {unused} are not used")
        return roles

    def _unlisted(self, frame: Frame, keyed: Mapping[str, str]) -> list[str]:
        taken = dict[int, str]()
        for key, names in ({key: [name] for key, name in keyed.items()} | self.lists).items():
            for name in names:
                if (at := frame.first.position(name)) in taken:
                    raise ConfigError(
                        f"data.{taken[at]} and data.{key} both name the column {name!r}; keep one"
                    )
                taken[at] = key
        return sorted((n for at, n in enumerate(frame.first.header) if at not in taken), key=loose)

    def _match(self, frame: Frame, names: list[str]) -> dict[str, str]:
        """Apply `data.roles`. A name wins over a pattern, and a pattern over later ones."""
        by_name: dict[str, str] = {}
        by_pattern: dict[str, str] = {}
        for pattern, role in self.patterns.items():
            same = [name for name in names if name == pattern]
            same = same or [name for name in names if loose(name) == loose(pattern)]
            fitting = [n for n in names if n and fnmatch.fnmatchcase(n.lower(), pattern.lower())]
            if not same and not fitting:
                raise ConfigError(
                    f"data.roles: {pattern!r} fits no column of {frame.first.path}, leaving aside "
                    "the label, the weight and those in a list. " + list_columns(frame.first.header)
                )
            by_name |= dict.fromkeys(same, role)
            by_pattern = dict.fromkeys(fitting, role) | by_pattern
        return by_pattern | by_name


def _as_key(role: str, names: list[str]) -> str:
    if role in ("numeric", "categorical", "text"):
        return f"'data.{role}=[{','.join(names)}]'"
    return f"'data.roles={{{','.join(f'{name}:{role}' for name in names)}}}'"


def _is_one_folder(frame: Frame, name: str) -> bool:
    """Return whether the column only comes from a folder above all the files, as in split=train."""
    values = {part.partitions.get(name) for part in frame.parts}
    return len(values) == 1 and None not in values


def _text_analyzers(ngrams: int, char_ngrams: Sequence[int] | None) -> list[Analyzer]:
    analyzers = []
    if longest := options.whole_number("ngrams", ngrams, 0, MAX_NGRAM):
        analyzers.append(Analyzer("word", (1, longest)))
    if char_ngrams is not None:
        sizes = list(char_ngrams) if isinstance(char_ngrams, Sequence) else []
        if list(map(type, sizes)) != [int, int] or not 1 <= sizes[0] <= sizes[1] <= MAX_NGRAM:
            raise ConfigError(
                f"data.char_ngrams is {char_ngrams!r}; give the shortest and longest length, from "
                f"1 to {MAX_NGRAM}, as in 'data.char_ngrams=[2,5]'"
            )
        analyzers.append(Analyzer("char_wb", sizes))
    if not analyzers:
        raise ConfigError(f"data.ngrams is {ngrams!r}; give 1 or more, or set data.char_ngrams")
    return analyzers
