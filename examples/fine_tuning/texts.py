"""Fine-tuning a pretrained encoder with LoRA, on a CSV with the columns `text` and `label`."""

import csv
import logging

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from trainer.errors import DataError

for client in ("httpx", "httpx2"):  # Or each request to the hub is printed.
    logging.getLogger(client).setLevel(logging.WARNING)


class Texts(torch.utils.data.Dataset):
    """A file to predict needs no labels. `classes` is in the config, and so in each checkpoint."""

    def __init__(self, path, classes):
        with open(path, newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file)
            if "text" not in (reader.fieldnames or ()):
                raise DataError(f"{path} has the columns {reader.fieldnames}; name one text")
            rows = list(reader)
        self.classes = [str(name) for name in classes]
        self.texts = [row["text"] for row in rows]
        labels = [row["label"] for row in rows if "label" in row]
        if unknown := set(labels) - set(self.classes):
            raise DataError(f"{path} has the label {unknown.pop()!r}; add it to data.train.classes")
        self.targets = [self.classes.index(label) for label in labels]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, row):
        return self.texts[row], self.targets[row] if self.targets else None


class Tokenise:
    def __init__(self, name, max_length=128):
        self.tokenizer, self.max_length = AutoTokenizer.from_pretrained(name), max_length

    def __call__(self, rows):
        texts, targets = map(list, zip(*rows, strict=True))
        options = {"padding": True, "truncation": True, "max_length": self.max_length}
        batch = dict(self.tokenizer(texts, return_tensors="pt", **options))
        return batch if targets[0] is None else batch | {"labels": torch.tensor(targets)}


def classifier(name, out_features, rank=4):
    labels = max(out_features, 2)  # Two classes are one output to us, and two to Hugging Face.
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=labels)
    lora = LoraConfig(task_type="SEQ_CLS", r=rank, target_modules=["query", "value"])
    return get_peft_model(model, lora).train()  # It is loaded in eval mode.
