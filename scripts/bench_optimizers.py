"""Validation scores of models of several kinds under each candidate for the default optimizer.

    scripts/python scripts/bench_optimizers.py DATA_FOLDER [PROBLEM ...]

docs/scores.md says what the folder holds. The pretrained model comes from Hugging Face.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch
from benchmarks.report import machine, print_table
from peft import LoraConfig, get_peft_model
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from trainer import Trainer, optim, tasks

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
CANDIDATES = {
    "The default": optim.auto,
    "Adagrad 0.1": optim.Adagrad,
    "Adam 0.001": optim.Adam,
    "Adam 0.0003": partial(optim.Adam, lr=3e-4),
    "Adam 0.0001": partial(optim.Adam, lr=1e-4),
}


class Problem(NamedTuple):
    model: Callable[[], nn.Module]
    rows: Callable[[Path], list[Any]]  # The last fifth is for validation.
    epochs: int
    seeds: int = 3
    task: Callable[[], Any] = tasks.Classification


def digits(_: Path) -> list[Any]:
    images, labels = load_digits(return_X_y=True)
    return list(zip(torch.tensor(images / 16).float().view(-1, 1, 8, 8), labels, strict=True))


def linear() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def mlp() -> nn.Module:
    hidden = nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(512, 10))


def cnn() -> nn.Module:
    first = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()
    second = nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*first, *second, nn.Linear(512, 10))


def sequences(_: Path) -> list[Any]:
    """The label says whether a sequence holds the token 3."""
    tokens = torch.randint(20, (2560, 12), generator=torch.Generator().manual_seed(0))
    return list(zip(tokens, (tokens == 3).any(1).long(), strict=True))


class Transformer(nn.Module):
    def __init__(self, has_table: bool = False) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(20, 64, sparse=has_table), nn.Linear(64, 1)
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(self.words(x)).mean(1))


def messages(data: Path) -> list[Any]:
    lines = (data / "sms_spam/SMSSpamCollection").read_text(encoding="utf-8").split("\n")[:2000]
    labels, texts = zip(*(line.split("\t", 1) for line in lines), strict=True)
    options = {"padding": True, "truncation": True, "max_length": 24, "return_tensors": "pt"}
    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(list(texts), **options)
    tokens["labels"] = torch.tensor([label == "spam" for label in labels]).long()
    return [{name: column[row] for name, column in tokens.items()} for row in range(len(texts))]


def minilm() -> nn.Module:
    return AutoModelForSequenceClassification.from_pretrained(PRETRAINED, num_labels=2)


def minilm_with_lora() -> nn.Module:
    lora = LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
    return get_peft_model(minilm(), lora).train()


OWN_LOSS = partial(tasks.ModelLoss, classifier=True)
PROBLEMS = {
    "Linear": Problem(linear, digits, epochs=10),
    "MLP": Problem(mlp, digits, epochs=10),
    "CNN": Problem(cnn, digits, epochs=10),
    "Transformer": Problem(Transformer, sequences, epochs=2),
    "Transformer on a table": Problem(partial(Transformer, has_table=True), sequences, epochs=2),
    "MiniLM with LoRA": Problem(minilm_with_lora, messages, epochs=2, seeds=1, task=OWN_LOSS),
    "MiniLM": Problem(minilm, messages, epochs=2, seeds=1, task=OWN_LOSS),
}


def score(problem: Problem, rows: list[Any], optimizer: Any) -> str:
    """The mean validation loss over the seeds, and the accuracy."""
    cut, results = len(rows) * 4 // 5, []
    for seed in range(problem.seeds):
        torch.manual_seed(seed)
        trainer = Trainer(problem.model(), problem.task(), optimizer, [], max_epochs=problem.epochs)
        train, val = DataLoader(rows[:cut], 32, shuffle=True), DataLoader(rows[cut:], 128)
        results.append(trainer.fit(train, val))
    loss, accuracy = (mean(each[name] for each in results) for name in ("loss", "accuracy"))
    return f"{loss:.3f} ({accuracy:.3f})"


def main(data: Path, names: list[str]) -> None:
    print(f"{machine()}\n")
    table = []
    for name in names or PROBLEMS:
        problem = PROBLEMS[name]
        rows = problem.rows(data)
        table.append([name, *(score(problem, rows, each) for each in CANDIDATES.values())])
        print(*table[-1], sep=" | ", file=sys.stderr)
    print_table(["Model", *CANDIDATES], table)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
