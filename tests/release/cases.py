"""The runs that each release leaves behind as fixtures, and how to continue them."""

from dataclasses import dataclass

USER = "tests.release.user_code"
COMMON = ("data.batch_size=8", "trainer.max_epochs=3", "device_ids=[]")
TABLE = ("data=table", "data.label=liked", "data.text=[review]", "data.categorical=[city]")
STOP = "trainer.max_steps=9"  # In the second epoch.


@dataclass(frozen=True)
class Case:
    file: str
    arguments: tuple[str, ...]
    named_again: tuple[str, ...] = ()  # Code that a checkpoint may not run unless it is named.

    @property
    def data(self):
        return f"data.train={self.file}", f"data.test={self.file}"

    @property
    def named_model(self):
        return tuple(each for each in self.named_again if each.startswith("model."))


CASES = {
    "table": Case("reviews.csv", (*TABLE, "data.numeric=[price]", "data.ngrams=2", STOP)),
    "hashed": Case("reviews.csv", (*TABLE, "data.hash_features=64", STOP)),
    "multilabel-fm": Case(
        "sets.txt", ("data=libsvm", "task=multilabel", "model=fm", "model.factors=2", STOP)
    ),
    "mlp-adam": Case(
        "classes.txt",
        (
            *("data=libsvm", "data.weighting=[tfidf]", "optimizer=adam", "optimizer.lr=0.05"),
            *("model=mlp", "model.hidden=[8]", "model.dropout=0.2", "scheduler=cosine"),
            "callbacks.stop.step=9",
        ),
        (f"callbacks.stop._target_={USER}.TerminateAt",),
    ),
    # The last batch of an epoch has three rows.
    "two-ranks": Case(
        "classes.txt",
        (
            *("data=libsvm", "model=mlp", "model.hidden=[8]", "model.dropout=0.2"),
            *("optimizer=sgd", "optimizer.momentum=0.5", "strategy=ddp", "processes=2", STOP),
        ),
    ),
    "frozen": Case(
        "classes.txt",
        (
            *("data=libsvm", 'param_groups=[{match:"*bias",lr:0.01}]', "trainer.monitor=accuracy"),
            *("scheduler=plateau", "scheduler.patience=0", STOP),
        ),
        (f"model._target_={USER}.PartlyFrozen", f"callbacks.count._target_={USER}.CountSteps"),
    ),
}
