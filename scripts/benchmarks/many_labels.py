"""Synthetic documents with very many labels, in the extreme-classification format.

Labels lie in topics of 100, and the n-th most frequent has a chance that follows n ** -0.8. A row
has up to three labels of one topic. Its 30 words come in equal parts from those labels' own 10
words, from the topic's 50, and from the whole vocabulary by Zipf's law.
"""

from pathlib import Path

import numpy as np
import scipy.sparse
from sklearn.feature_extraction.text import TfidfTransformer

WORDS, TOPIC_SIZE = 50_000, 100


def documents(rows: int, labels: int) -> tuple[scipy.sparse.csr_array, scipy.sparse.csr_array]:
    """Return the rows' tf-idf features, and their label sets."""
    random, topics = np.random.default_rng(0), labels // TOPIC_SIZE
    of_label = random.integers(WORDS, size=(labels, 10))
    of_topic = random.integers(WORDS, size=(topics, 50))

    def zipf(count: int, power: float, shape: tuple[int, ...]) -> np.ndarray:
        chances = np.arange(1, count + 1) ** -power
        return random.choice(count, shape, p=chances / chances.sum())

    def ten_of(choices: np.ndarray, owners: np.ndarray) -> np.ndarray:
        return choices[owners, random.integers(choices.shape[1], size=(rows, 10))]

    first = zipf(labels, 0.8, (rows, 1))
    others = first % topics + topics * zipf(TOPIC_SIZE, 0.8, (rows, 2))
    chosen = np.hstack([first, np.where(random.random((rows, 2)) < 0.5, others, first)])
    speakers = ten_of(chosen, np.arange(rows)[:, None])
    parts = (
        ten_of(of_label, speakers),
        ten_of(of_topic, first % topics),
        zipf(WORDS, 1.0, (rows, 10)),
    )
    x = TfidfTransformer().fit_transform(_counted(np.hstack(parts), WORDS))
    return scipy.sparse.csr_array(x), _counted(random.permutation(labels)[chosen], labels).sign()


def _counted(columns: np.ndarray, width: int) -> scipy.sparse.csr_array:
    rows = np.arange(len(columns)).repeat(columns.shape[1])
    entries = np.ones(columns.size, np.float32), (rows, columns.ravel())
    return scipy.sparse.csr_array(entries, shape=(len(columns), width))


def write(path: Path, x: scipy.sparse.csr_array, y: scipy.sparse.csr_array) -> None:
    x, y = x.sorted_indices().tolil(), y.tolil()
    with path.open("w") as file:
        print(*x.shape, y.shape[1], file=file)
        for labels, columns, values in zip(y.rows, x.rows, x.data, strict=True):
            pairs = (f"{column}:{value:.4f}" for column, value in zip(columns, values, strict=True))
            print(",".join(map(str, labels)), *pairs, file=file)
