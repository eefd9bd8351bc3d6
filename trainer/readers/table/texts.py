"""Many short texts: as Python's strings, or packed as Arrow packs them, for the kernels.

A log has millions of codes, and to make a string of each would take longer than to parse it.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from trainer.readers.table.threads import unlocked_cached_property
from trainer.readers.table.values import read_numbers

FEW_TEXTS = 50  # These are quicker as strings than packed.
_CODE_BYTES = b"-_0123456789abcdefghijklmnopqrstuvwxyz"
_NUMBER_BYTES = b"-+.0123456789eE"
_TEXTS_TO_MERGE = 1 << 20


class Packed(NamedTuple):
    """Text i is `data[offsets[i]:offsets[i + 1]]`, in UTF-8."""

    data: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, strings: list[str]) -> Self:
        joined = "".join(strings)
        parts = strings if joined.isascii() else map(_utf8, strings)
        ends = itertools.accumulate(map(len, parts), initial=0)
        data = np.frombuffer(_utf8(joined), np.uint8)
        return cls(data, np.fromiter(ends, np.int64, len(strings) + 1))

    @classmethod
    def from_arrow(cls, array: Any) -> Self:
        import pyarrow as pa

        _, offsets, data = array.buffers()
        kind = np.int64 if pa.types.is_large_string(array.type) else np.int32
        ends = np.frombuffer(offsets, kind, array.offset + len(array) + 1)[array.offset :]
        content = np.frombuffer(data or b"", np.uint8)[: ends[-1]]
        content.flags.writeable = False  # numba would compile again for a writable one.
        return cls(content, ends.astype(np.int64))

    def to_arrow(self) -> Any:
        import pyarrow as pa

        buffers = map(pa.py_buffer, (self.offsets, self.data))
        return pa.LargeStringArray.from_buffers(len(self.offsets) - 1, *buffers)

    def strings(self, is_wanted: np.ndarray) -> list[str]:
        return _strings(self.to_arrow().filter(is_wanted))

    def hashes(self, prefix: str = "") -> np.ndarray:
        return _kernels().murmur_hashes(np.frombuffer(_utf8(prefix), np.uint8), *self)

    def are_empty(self) -> np.ndarray:
        return self.offsets[1:] == self.offsets[:-1]


class Texts:
    """The texts of a column in one block, without spaces around them."""

    def __init__(self, strings: list[str]) -> None:
        self.strings = strings

    def __len__(self) -> int:
        return len(self.strings)

    def string(self, at: int) -> str:
        return self.strings[at]

    def numbers(self, decimal: str) -> np.ndarray:
        """NaN for one that is missing, and infinity for what is no number."""
        return read_numbers(self.strings, decimal)

    @property
    def codes(self) -> Packed | None:
        """The texts, if they hold only digits, small letters, - and _. Each is its own category."""
        return self._packed if _are_codes(self._packed.data.tobytes()) else None

    @unlocked_cached_property
    def folded_codes(self) -> Packed | None:
        """As `codes`, with capitals made small."""
        data = self._packed.data.tobytes().lower()
        return (
            self._packed._replace(data=np.frombuffer(data, np.uint8)) if _are_codes(data) else None
        )

    @unlocked_cached_property
    def _packed(self) -> Packed:
        return Packed.of(self.strings)


class StoredTexts(Texts):
    """In an Arrow array. Strings are made only if they are asked for."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def string(self, at: int) -> str:
        return self._array[at].as_py().strip()

    def numbers(self, decimal: str) -> np.ndarray:
        import pyarrow as pa
        import pyarrow.compute

        if len(self) <= FEW_TEXTS or decimal != ".":
            return super().numbers(decimal)
        if not self._packed.data.tobytes().translate(None, _NUMBER_BYTES):
            filled = pa.compute.if_else(self._packed.are_empty(), None, self._array)
            with contextlib.suppress(pa.ArrowInvalid):
                return filled.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return super().numbers(decimal)

    @unlocked_cached_property
    def strings(self) -> list[str]:
        return list(map(str.strip, _strings(self._array)))

    @unlocked_cached_property
    def _packed(self) -> Packed:
        self._array.validate(full=True)  # The kernels do not check bounds.
        return Packed.from_arrow(self._array)


def distinct_texts(array: Any) -> tuple[Any, np.ndarray]:
    """An Arrow array's, in the order in which they come, and each text's place among them."""
    keyed = _kernels().with_keys(*Packed.from_arrow(array))
    codes, firsts = _kernels().number_texts(_free_slots(len(array)), keyed)
    return array.take(firsts), codes


def count_texts(counted: Iterable[tuple[Packed, np.ndarray]]) -> tuple[Packed, np.ndarray]:
    """The distinct texts that have a count, sorted, and each one's total."""
    import pyarrow as pa

    def merged() -> tuple[Any, np.ndarray]:
        distinct, codes = distinct_texts(pa.concat_arrays(arrays))
        totals = np.bincount(codes, np.concatenate(counts), len(distinct))
        return distinct, totals.astype(np.int64)

    arrays, counts, waiting = [Packed.of([]).to_arrow()], [np.zeros(0, np.int64)], 0
    for texts, own in counted:
        arrays.append(texts.to_arrow().filter(own > 0))
        counts.append(own[own > 0])
        waiting += len(counts[-1])
        if waiting > max(2 * len(arrays[0]), _TEXTS_TO_MERGE):  # Memory then follows their number.
            distinct, totals = merged()
            arrays, counts, waiting = [distinct], [totals], 0
    distinct, totals = merged()
    order = _sorted_order(distinct)
    return Packed.from_arrow(distinct.take(order)), totals[order]


def _sorted_order(array: Any) -> np.ndarray:
    import pyarrow.compute

    heads = _kernels().first_bytes(*Packed.from_arrow(array))
    order = heads.argsort()  # Several times quicker, and enough for most codes.
    return order if np.diff(heads[order]).all() else pyarrow.compute.sort_indices(array).to_numpy()


class Index:
    """Finds packed texts among some distinct ones."""

    def __init__(self, texts: Packed) -> None:
        self._known = _kernels().with_keys(*texts)
        self._slots = _free_slots(len(texts.offsets) - 1)
        _kernels().number_texts(self._slots, self._known)

    def find(self, texts: Packed) -> np.ndarray:
        """Each one's place, or -1."""
        return _kernels().find_texts(self._slots, self._known, *texts)


def _free_slots(texts: int) -> np.ndarray:
    """The kernels need a power of two of them, and some that stay free, or -1."""
    return np.full(2 << texts.bit_length(), -1, np.int32)


@functools.cache
def _kernels() -> Any:
    """numba takes long to import."""
    from trainer.readers.table import text_kernels

    return text_kernels


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _are_codes(data: bytes) -> bool:
    return not data.translate(None, _CODE_BYTES)


def _strings(array: Any) -> list[str]:
    return array.to_numpy(zero_copy_only=False).tolist()
