import io

import numpy as np
import torch


def all_rows(count):
    return np.arange(count), np.arange(0)


def first(kept):
    """A split that trains on the first rows and holds out the rest."""
    return lambda count: (np.arange(kept), np.arange(kept, count))


def dense(dataset):
    return dataset.to_scipy().toarray()


def own_labels(dataset):
    return [dataset.classes[number] for number in dataset.targets]


def restored(reader, blank):
    """`blank`, after loading the state of `reader` as a checkpoint would carry it."""
    file = io.BytesIO()
    torch.save(reader.state_dict(), file)
    file.seek(0)
    blank.load_state_dict(torch.load(file, weights_only=True))
    return blank
