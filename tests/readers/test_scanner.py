import random
import re
from fractions import Fraction

import numba
import numpy as np
import pytest

from trainer.errors import DataError
from trainer.readers import read_libsvm, scanner

NUMBER = rb"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
PIECES = [
    *(b"0", b"1", b"7", b"23", b"9" * 19, b":", b":", b" ", b" ", b"\t", b"\n", b"\r", b"\r\n"),
    *(b",", b".", b"-", b"+", b"e", b"E-", b"#", b"q", b"qi", b"qid", b"qid:", b"nan", b"\0"),
    *(b"\xff", b" 3:1", b" 12:0.5", b"\n1", b"1e999"),
]


def fuzzed(seed, count):
    chance = random.Random(seed)
    return (b"".join(chance.choices(PIECES, k=chance.randrange(12))) for _ in range(count))


def reference(text):
    """The rows as (labels, pairs), or None if the text is not LIBSVM."""
    rows = []
    for line in re.split(rb"\r\n|\r|\n", text):
        tokens = re.findall(rb"[^ \t]+", line.partition(b"#")[0])
        labels, pairs, expects_label = [], [], True
        for token in tokens:
            while expects_label and (match := re.match(rb"(%s)(,|\Z)" % NUMBER, token)):
                labels.append(float(match[1]))
                token, expects_label = token[match.end() :], bool(match[2])
            if not token:
                continue
            expects_label = False
            if (match := re.fullmatch(rb"(\d{1,19}):(%s)" % NUMBER, token)) and (
                int(match[1]) <= scanner.MAX_INDEX
            ):
                with np.errstate(over="ignore"):
                    pairs.append((int(match[1]), np.float32(float(match[2]))))
            elif not re.fullmatch(rb"qid:[^:]*", token):
                return None
        if tokens:
            rows.append((labels, pairs))
    return rows


def rows_of(block):
    pairs = list(zip(block.indices.tolist(), block.values, strict=True))
    return [
        (
            block.labels[slice(*block.label_offsets[row : row + 2])].tolist(),
            pairs[slice(*block.offsets[row : row + 2])],
        )
        for row in range(len(block.lines))
    ]


def test_fuzzing_stays_in_bounds_and_agrees_with_a_plain_parser(monkeypatch):
    checked = numba.njit(boundscheck=True, error_model="numpy")(scanner._scan.py_func)
    monkeypatch.setattr(scanner, "_scan", checked)
    densest = [b"\n" * 99, b"1\n" * 99, b"1," * 99, b"1:1 " * 99, b"1e99," * 99, b"\r" * 99]
    accepted = 0
    for text in [*densest, *fuzzed(0, 30_000)]:
        block = scanner.scan(text)
        assert (rows_of(block) if block.fault < 0 else None) == reference(text), text
        accepted += block.fault < 0
        unlabelled = scanner.scan(text, labelled=False, keep_blank=True)
        assert not len(unlabelled.labels)
    assert 3_000 < accepted < 27_000


def test_a_fuzzed_file_is_read_or_refused_with_a_data_error(write, cache):
    outcomes = set()
    for text in fuzzed(1, 300):
        try:
            read_libsvm(write(b"1 1:1\n" + text, "fuzz"), labels="sets").to_scipy().check_format()
            outcomes.add("read")
        except DataError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def random_numbers(chance):
    for _ in range(5_000):
        number = chance.uniform(-1, 1) * 10.0 ** chance.randint(-50, 38)
        yield from (repr(number), f"{number:.6g}", f"{number:.30f}", f"{number:.18E}")


def midpoints(chance):
    """Decimals on, just below and just above the midpoint of two neighbouring float32s."""
    for _ in range(3_000):
        low = np.uint32(chance.randrange(0x7F000000)).view(np.float32)
        middle = (Fraction(float(low)) + Fraction(float(np.nextafter(low, np.inf)))) / 2
        exact = int(middle * 10**160)
        for cut in (16, 17, 19, 25, 200):
            spare = max(len(str(exact)) - cut, 0)
            yield from (f"{exact // 10**spare + step}e{spare - 160}" for step in (-1, 0, 1))


def spellings(chance):
    yield from ("-0", "+.5", "5.", "007", "1e+0", "1e-400", "0e999999999999999999999", "1e-45")
    yield from ("0." + "0" * 400 + "1e400", "1" + "0" * 400 + "e-400", "3.4028235e38")


@pytest.mark.parametrize("source", [random_numbers, midpoints, spellings])
def test_numbers_have_the_bits_that_python_gives(source):
    texts = list(source(random.Random(0)))
    block = scanner.scan("".join(f"{text} 1:{text}\n" for text in texts).encode())
    expected = np.array([float(text) for text in texts])
    assert block.labels.tobytes() == expected.tobytes()
    assert block.values.tobytes() == expected.astype(np.float32).tobytes()
