"""Draws the very masks of torch's dropout, many times faster, and moves its generator on alike.

torch takes two words of a Mersenne Twister for each number, one call at a time. Here the twister's
whole state is advanced in vectorised loops.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from trainer.backends.cpu.kernels import Array
from trainer.utils.jit import inlined, kernel

_WORDS, _LAG = 624, 397
# The start of `Generator.get_state()`. Checkpoints hold it, so torch keeps its layout.
_STATE = np.dtype(
    [("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", _WORDS)]
)
_u32 = np.uint32


def draw_noise(count: int, keep: float, generator: torch.Generator) -> Tensor:
    """Draw `count` factors: `1 / keep` with the chance `keep`, and otherwise 0."""
    saved = generator.get_state()
    state = saved.numpy()[: _STATE.itemsize].view(_STATE)
    words, noise = state["words"][0].astype(np.uint32), np.empty(count, np.float32)
    factor = np.float32(1) / np.float32(keep)
    used = _draw(words, _WORDS + 1 - int(state["left"][0]), math.ceil(keep * 2**53), factor, noise)
    state["words"], state["next"], state["left"] = words, used, _WORDS + 1 - used
    generator.set_state(saved)
    return torch.from_numpy(noise)


@functools.cache
def draws_as_torch() -> bool:
    """Return whether this build of torch draws that way. One that leaves it to MKL does not."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    expected = torch.empty(1000, dtype=torch.float32, device="cpu")
    expected.bernoulli_(0.7, generator=theirs).div_(0.7)
    is_same = draw_noise(1000, 0.7, ours).equal(expected)
    return is_same and ours.get_state().equal(theirs.get_state())


@kernel
def _draw(words: Array, used: int, limit: int, factor: float, noise: Array) -> int:
    """Fill `noise`. `used` counts the state's words that have been taken, and is returned anew."""
    drawn, have, done = np.empty(_WORDS + 2, np.uint32), 0, 0
    while done < len(noise):
        if used == _WORDS:
            _twist(words)
            used = 0
        taken = min(_WORDS - used, 2 * (len(noise) - done) - have)
        _temper(words[used : used + taken], drawn[have:])
        used, have = used + taken, have + taken
        _compare(drawn.view(np.uint64), limit, factor, noise[done : done + have // 2])
        drawn[0] = drawn[have - 1]  # An odd word waits for its partner.
        done, have = done + have // 2, have % 2
    return used


@inlined
def _twist(words: Array) -> None:
    for i in range(_WORDS - _LAG):
        words[i] = words[i + _LAG] ^ _mixed(words[i], words[i + 1])
    for i in range(_LAG - 1):
        at = i + (_WORDS - _LAG)
        words[np.uint64(at)] = words[i] ^ _mixed(words[np.uint64(at)], words[np.uint64(at + 1)])
    words[_WORDS - 1] = words[_LAG - 1] ^ _mixed(words[_WORDS - 1], words[0])


@inlined
def _mixed(word: int, following: int) -> np.uint32:
    joined = _u32(word & 0x80000000 | following & 0x7FFFFFFF)
    return _u32(joined >> 1 ^ (0x9908B0DF if joined & 1 else 0))


@inlined
def _temper(words: Array, out: Array) -> None:
    for i in range(len(words)):
        word = _u32(words[i] ^ words[i] >> 11)
        word = _u32(word ^ word << 7 & 0x9D2C5680)
        word = _u32(word ^ word << 15 & 0xEFC60000)
        out[i] = word ^ word >> 18


@inlined
def _compare(pairs: Array, limit: int, factor: float, noise: Array) -> None:
    """Keep a number if 53 bits of its pair of words, of which the first is the higher, are few."""
    for i in range(len(noise)):
        pair = np.int64(pairs[i])
        bits = (pair & 0x1FFFFF) << 32 | pair >> 32 & 0xFFFFFFFF
        noise[i] = factor if bits < limit else np.float32(0)
