"""The same training step, written the ways that people write it.

`run(steps)` returns the seconds for a step, batching included, and the table afterwards. The
clock starts after `warm_up` steps, so nobody pays for allocating optimizer state.
"""

import functools
import itertools
import logging
import time
import warnings
from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import nn

import trainer
import trainer.events
from benchmarks.workload import LEARNING_RATE, make_data

warnings.filterwarnings("ignore", "Sparse")


class Clock:
    def __init__(self, device, steps, warm_up):
        self.device, self.steps, self.total = device, steps, steps + warm_up
        self.marks = {0: time.perf_counter()}
        self.warm_up = warm_up

    def after(self, step):
        if step in (self.warm_up, self.total):
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            self.marks[step] = time.perf_counter()

    def result(self, table):
        seconds = (self.marks[self.total] - self.marks[self.warm_up]) / self.steps
        return seconds, table.detach().cpu()


class Ours:
    package = trainer
    settings = MappingProxyType({})

    def __init__(self, cell):
        self.cell = cell
        self.dataset = _dataset(self.package, cell.width)
        self.layer = self.package.SparseLinear(cell.width, cell.outputs)
        self.layer.weight.data.copy_(cell.initial_table())
        self.model = nn.Sequential(self.layer, cell.head()) if cell.hidden else self.layer

    def run(self, steps, warm_up=2):
        cell, clock = self.cell, Clock(self.cell.device, steps, warm_up)
        package = self.package

        class Timer(package.Callback):
            """Like the progress bar, it need not hear of every step."""

            samples_every = warm_up

            @trainer.events.samples_steps
            def on_step(self, event):
                clock.after(event.step)
                self.samples_every = warm_up if event.step < warm_up else None

        package.Trainer(
            self.model,
            package.tasks.Classification(),
            functools.partial(package.optim.Adagrad, lr=LEARNING_RATE),
            [cell.device.index or 0] if cell.device.type == "cuda" else [],
            callbacks=[Timer()],
            max_steps=clock.total,
            **self.settings,
        ).fit(package.SparseLoader(self.dataset, cell.batch_size, shuffle=True, seed=0))
        return clock.result(self.layer.weight)


class OursWithTriton(Ours):
    settings = MappingProxyType({"backend": "triton"})


class OursWithGraph(Ours):
    settings = MappingProxyType({"backend": "triton", "cuda_graph": True})

    def run(self, steps, warm_up=5):  # The capture is over by then.
        return super().run(steps, warm_up)


class OwnLoop(Ours):
    """Our loader, layer and optimizer in a user's own loop, which has the gradient written out."""

    def run(self, steps, warm_up=2):
        cell, model = self.cell, self.model.to(self.cell.device)
        optimizer = trainer.optim.Adagrad(model.parameters(), LEARNING_RATE)
        loader = trainer.SparseLoader(self.dataset, cell.batch_size, cell.device, shuffle=True)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        clock = Clock(cell.device, steps, warm_up)
        for step, (x, y) in enumerate(itertools.islice(batches, clock.total), 1):
            loss = F.binary_cross_entropy_with_logits(model(x)[:, 0], y.float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            clock.after(step)
        return clock.result(self.layer.weight)


@functools.lru_cache(maxsize=2)
def _dataset(package, width):
    return package.SparseDataset(*make_data(width))


class HandLoop:
    """SciPy slices feed `first`; subclasses say how that multiplies by the table."""

    def __init__(self, cell):
        self.cell, self.device = cell, cell.device
        self.x, self.y = make_data(cell.width)
        self.y = torch.from_numpy(self.y).float()
        self.bias = nn.Parameter(torch.zeros(cell.outputs, device=cell.device))
        self.head = cell.head().to(cell.device)
        self.table = nn.Parameter(cell.initial_table().to(cell.device))
        self.dense = [self.bias, *self.head.parameters()]
        self.optimizer = self.make_optimizer()

    def parts(self, rows):
        return [torch.from_numpy(a).to(self.device) for a in (rows.indptr, rows.indices, rows.data)]

    def loss(self, product, y):
        return F.binary_cross_entropy_with_logits(self.head(product + self.bias)[:, 0], y)

    def run(self, steps, warm_up=2):
        clock = Clock(self.device, steps, warm_up)
        for step, rows in enumerate(itertools.islice(self.cell.batches(), clock.total), 1):
            loss = self.loss(self.first(*self.parts(self.x[rows])), self.y[rows].to(self.device))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            clock.after(step)
        return clock.result(self.table)


class EmbeddingBagLoop(HandLoop):
    def make_optimizer(self):
        return torch.optim.Adagrad([self.table, *self.dense], LEARNING_RATE)

    def first(self, offsets, columns, values):
        options = {"mode": "sum", "sparse": True, "include_last_offset": True}
        return F.embedding_bag(columns, self.table, offsets, per_sample_weights=values, **options)


class DenseOptimizerLoop(HandLoop):
    """A dense gradient and torch's fused Adagrad, which is quick while the table is small."""

    def make_optimizer(self):
        fused = self.device.type == "cpu"
        return torch.optim.Adagrad([self.table, *self.dense], LEARNING_RATE, fused=fused)

    def first(self, offsets, columns, values):
        count = len(offsets) - 1
        if self.cell.hidden:
            shape = count, self.cell.width
            return torch.sparse_csr_tensor(offsets, columns, values, shape) @ self.table
        terms = self.table[:, 0].index_select(0, columns) * values
        rows = torch.repeat_interleave(offsets.diff(), output_size=len(columns)).long()
        return terms.new_zeros(count).index_add(0, rows, terms)[:, None]


class Fbgemm(HandLoop):
    """The table is updated inside backward. Its width has to be a multiple of four."""

    def make_optimizer(self):
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        outputs = self.cell.outputs
        is_gpu = self.device.type == "cuda"  # That needs FBGEMM's CUDA build.
        location = ops.EmbeddingLocation.DEVICE if is_gpu else ops.EmbeddingLocation.HOST
        compute = ops.ComputeDevice.CUDA if is_gpu else ops.ComputeDevice.CPU
        layout = self.cell.width, max(outputs, 4), location, compute
        self.bags = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [layout],
            optimizer=ops.OptimType.EXACT_ADAGRAD,
            learning_rate=LEARNING_RATE,
            eps=1e-10,
            stochastic_rounding=False,
            device=self.device,
        )
        self.table = self.bags.split_embedding_weights()[0][:, :outputs].copy_(self.table.data)
        return torch.optim.Adagrad(self.dense, LEARNING_RATE, fused=not is_gpu)

    def first(self, offsets, columns, values):
        return self.bags(columns.long(), offsets.long(), values)[:, : self.cell.outputs]


class Lightning(Ours):
    """Our loader, layer and optimizer under Lightning's loop, with no logging."""

    def run(self, steps, warm_up=2):
        import lightning

        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        cell, clock = self.cell, Clock(self.cell.device, steps, warm_up)

        class Module(lightning.LightningModule):
            def __init__(self, model):
                super().__init__()
                self.model = model

            def training_step(self, batch, index):
                x, y = batch
                return F.binary_cross_entropy_with_logits(self.model(x)[:, 0], y.float())

            def configure_optimizers(self):
                return trainer.optim.Adagrad(self.parameters(), LEARNING_RATE)

            def transfer_batch_to_device(self, batch, device, index):
                return batch  # The loader has built it there.

            def on_train_batch_end(self, outputs, batch, index):
                clock.after(self.global_step)

        loader = trainer.SparseLoader(self.dataset, cell.batch_size, cell.device, shuffle=True)
        is_gpu = cell.device.type == "cuda"
        with warnings.catch_warnings(action="ignore"):
            lightning.Trainer(
                accelerator=cell.device.type,
                devices=[cell.device.index or 0] if is_gpu else 1,
                max_steps=clock.total,
                barebones=True,
            ).fit(Module(self.model), loader)
        return clock.result(self.layer.weight)


PEERS = {
    "EmbeddingBag loop": EmbeddingBagLoop,
    "Dense-optimizer loop": DenseOptimizerLoop,
    "FBGEMM": Fbgemm,
    "Lightning": Lightning,
}
