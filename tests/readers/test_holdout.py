import numpy as np

from trainer.readers.holdout import Holdout


def test_classes_are_held_out_in_proportion():
    generator = np.random.default_rng(0)
    for seed in range(200):
        sizes = generator.integers(1, generator.integers(2, 80), generator.integers(2, 7))
        classes = generator.permutation(np.repeat(np.arange(len(sizes)), sizes))
        fraction = generator.choice([0.05, 0.1, 0.3])
        train, val = Holdout(fraction, "stratified", seed)(len(classes), classes)
        held = np.bincount(classes[val], minlength=len(sizes))
        assert sorted([*train, *val]) == list(range(len(classes)))
        assert len(val) == len(Holdout(fraction, "random", seed)(len(classes))[1])
        assert (held < sizes).all() or sizes.max() == 1
        assert (held[sizes > 1] > 0).all() or len(val) < (sizes > 1).sum()
        assert (sizes * len(val) / len(classes) < 1).any() or (
            abs(held - sizes * len(val) / len(classes)) < 1
        ).all()


def test_the_seed_chooses_the_rows():
    classes = np.arange(100) % 2
    first, same, other = (Holdout(0.1, "stratified", seed)(100, classes)[1] for seed in (0, 0, 1))
    assert first.tolist() == same.tolist() != other.tolist()
