"""Keeping passwords and tokens out of the files that a run saves."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from trainer import tree
from trainer.output import without_passwords

_SECRET_NAME = re.compile(
    r"(.*_)?(password|passwd|secret|webhook|webhook_url|(api|access|secret|private)_?key)", re.I
)
_TOKEN_NAME = re.compile(r"(.*_)?token", re.I)
_CREDENTIAL = re.compile(r"[\w.:/+=~-]{16,}", re.ASCII)  # A tokeniser's [CLS] or <|eot|> is none.
_SHORTEST_IN_ENVIRONMENT = 8


def _is_secret(name: Any, value: Any) -> bool:
    if type(value) not in (str, int) or value == "" or "${" in str(value):
        return False
    is_a_token = _TOKEN_NAME.fullmatch(str(name)) and _CREDENTIAL.fullmatch(str(value))
    return bool(is_a_token or _SECRET_NAME.fullmatch(str(name)))


def secret_keys(node: Any, path: tree.Path = ()) -> Iterator[tuple[tree.Path, str]]:
    """Each key that is named as a secret, or that has the value of such a variable."""
    if path == ("data", "roles"):  # Its keys are the names of columns.
        return
    for key, child in (tree.children_of(node) or {}).items():
        if isinstance(node, Mapping) and (_is_secret(key, child) or _is_from_environment(child)):
            yield (*path, key), str(child)
        else:
            yield from secret_keys(child, (*path, key))


def _is_from_environment(value: Any) -> bool:
    if not isinstance(value, str) or len(value) < _SHORTEST_IN_ENVIRONMENT:
        return False
    return any(text == value and _is_secret(name, text) for name, text in os.environ.items())


def without_secrets(config: dict[str, Any]) -> dict[str, Any]:
    """A copy that lacks the secret keys, and the passwords in addresses."""
    public = tree.map_leaves(
        lambda leaf, _: without_passwords(leaf) if isinstance(leaf, str) else leaf, config
    )
    for path, _ in secret_keys(config):
        parent = public
        for key in path[:-1]:
            parent = parent[key]
        del parent[path[-1]]
    return public


def hidden_in(text: str, config: Mapping[str, Any]) -> str:
    """An argument of the command, without any secret of the config that it gave."""
    for _, secret in secret_keys(config):
        text = text.replace(secret, "<secret>")
    return without_passwords(text)
