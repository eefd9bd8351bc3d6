"""Compiled loops over packed texts. Text i is `data[offsets[i]:offsets[i + 1]]`, in UTF-8."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from trainer.jit import kernel

Array = np.ndarray
_i64: Callable[[Any], int] = np.int64  # type: ignore[assignment]
_u64 = np.uint64  # An unsigned position spares numba's test for counting from the end.
_MASK = 0xFFFFFFFF


@numba.njit
def _rotated(value: int, bits: int) -> int:
    return (value << bits | value >> 32 - bits) & _MASK


@numba.njit
def _scrambled(word: int) -> int:
    return _rotated(word * 0xCC9E2D51 & _MASK, 15) * 0x1B873593 & _MASK


@kernel
def murmur_hashes(prefix: Array, data: Array, offsets: Array) -> Array:
    """The 32-bit MurmurHash3 of the prefix and each text, signed, as scikit-learn has it."""
    hashes = np.empty(len(offsets) - 1, np.int32)
    for text in range(len(hashes)):
        shift = offsets[text] - len(prefix)
        length, state, word = offsets[text + 1] - shift, 0, 0
        for at in range(length):
            byte = prefix[at] if at < len(prefix) else data[shift + at]
            word |= _i64(byte) << 8 * (at & 3)
            if at & 3 == 3:
                state = (_rotated(state ^ _scrambled(word), 13) * 5 + 0xE6546B64) & _MASK
                word = 0
        state ^= _scrambled(word) ^ length
        state = (state ^ state >> 16) * 0x85EBCA6B & _MASK
        state = (state ^ state >> 13) * 0xC2B2AE35 & _MASK
        hashes[text] = state ^ state >> 16
    return hashes


@kernel
def fill_slots(hashes: Array, slots: Array) -> None:
    """Put each text's number in the first slot from its hash on that is free, which is -1."""
    for text in range(len(hashes)):
        slot = hashes[text] & len(slots) - 1
        while slots[slot] >= 0:
            slot = slot + 1 & len(slots) - 1
        slots[slot] = text


@kernel
def find_texts(
    slots: Array, known: Array, known_offsets: Array, hashes: Array, data: Array, offsets: Array
) -> Array:
    """Each text's number among the known ones, or -1."""
    found = np.empty(len(hashes), np.int64)
    for text in range(len(hashes)):  # On their own, these misses of the cache overlap.
        found[text] = slots[hashes[text] & len(slots) - 1]
    for text in range(len(hashes)):
        slot, start = hashes[text] & len(slots) - 1, offsets[text]
        length = offsets[text + 1] - start
        while found[text] >= 0:
            other, same = known_offsets[found[text]], 0
            if known_offsets[found[text] + 1] - other == length:
                while same < length and known[other + same] == data[start + same]:
                    same += 1
                if same == length:
                    break
            slot = slot + 1 & len(slots) - 1
            found[text] = slots[slot]
    return found


@kernel
def assemble_rows(
    offsets: Array, columns: Array, values: Array, picks: Array
) -> tuple[Array, Array, Array]:
    """Row i is the given rows `picks[:, i]`, end to end."""
    parts, rows = picks.shape
    lengths = (offsets[1:] - offsets[:-1]).astype(np.int32)
    new_offsets = np.zeros(rows + 1, np.int64)
    for part in range(parts):
        for row in range(rows):
            new_offsets[row + 1] += lengths[_u64(picks[part, row])]
    new_offsets = new_offsets.cumsum()
    # One to spare, since a first entry is copied whether or not there is one: a branch costs more.
    new_columns = np.empty(new_offsets[-1] + 1, np.int32)
    new_values = np.empty(new_offsets[-1] + 1, np.float32)
    columns, values = np.append(columns, np.int32(0)), np.append(values, np.float32(0))
    end = _u64(0)
    for row in range(rows):
        for part in range(parts):
            pick = _u64(picks[part, row])
            start, length = _u64(offsets[pick]), _u64(lengths[pick])
            new_columns[end], new_values[end] = columns[start], values[start]
            for entry in range(_u64(1), length):
                new_columns[end + entry] = columns[start + entry]
                new_values[end + entry] = values[start + entry]
            end += length
    return new_offsets, new_columns[:-1], new_values[:-1]


@kernel
def single_entries(columns: Array, values: Array | None) -> tuple[Array, Array, Array]:
    """A row for each of `columns`, which is empty where that is negative."""
    offsets = np.zeros(len(columns) + 1, np.int64)
    new_columns, new_values = np.empty(len(columns), np.int32), np.ones(len(columns), np.float32)
    end = 0
    for row in range(len(columns)):
        new_columns[end] = columns[row]
        if values is not None:
            new_values[end] = values[row]
        end += columns[row] >= 0
        offsets[row + 1] = end
    return offsets, new_columns[:end], new_values[:end]
