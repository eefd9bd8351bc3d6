"""Device bugs as users write them. Each has a corrected twin, chosen by `fixed=true`.

The line that a rehearsal has to blame ends with the bug's name.
"""

import torch
import torch.nn.functional as F
from torch import nn

from trainer import DeviceMixin, SparseLinear, StepOutput, Task


class Base(DeviceMixin):
    def __init__(self, in_features, out_features, fixed=False):
        super().__init__()
        self.first, self.fixed = SparseLinear(in_features, out_features), fixed
        self.prepare()

    def prepare(self):
        pass

    def forward(self, x):
        return self.right(self.first(x)) if self.fixed else self.wrong(self.first(x))


class FactoryWithoutDevice(Base):
    def wrong(self, x):
        return x + torch.ones(len(x), 1)  # FactoryWithoutDevice

    def right(self, x):
        return x + torch.ones(len(x), 1, device=self.device)


class HardCodedGpu(Base):
    def wrong(self, x):
        return x + torch.ones(1, device="cuda:0")  # HardCodedGpu

    def right(self, x):
        return x + torch.ones(1, device="cuda")


class NotABuffer(Base):
    def prepare(self):
        self.attribute = torch.ones(1)  # made NotABuffer
        self.register_buffer("buffer", torch.ones(1))

    def wrong(self, x):
        return x * self.attribute  # NotABuffer

    def right(self, x):
        return x * self.buffer


class LayersInAList(Base):
    def prepare(self):
        self.plain = [nn.Linear(1, 1)]  # made LayersInAList
        self.registered = nn.ModuleList([nn.Linear(1, 1)])

    def wrong(self, x):
        return self.plain[0](x)  # LayersInAList

    def right(self, x):
        return self.registered[0](x)


class DeviceStoredEarly(Base):
    def prepare(self):
        self.where = self.device

    def wrong(self, x):
        return x + torch.ones(1, device=self.where)  # DeviceStoredEarly

    def right(self, x):
        return x + x.new_ones(1)


class NumpyOnGpu(Base):
    def wrong(self, x):
        return x + float(x.detach().numpy().mean())  # NumpyOnGpu

    def right(self, x):
        return x + 0 * float(x.detach().cpu().numpy().mean())


class StrayAllocation(Base):
    def wrong(self, x):
        torch.empty(4, device="cuda:0")  # StrayAllocation
        return x

    def right(self, x):
        torch.empty(4, device="cuda")
        return x


class CachedOnFirstCall(Base):
    def prepare(self):
        self.cache = {}

    def wrong(self, x):
        return x + self.cache.setdefault("one", x.new_ones(1))  # CachedOnFirstCall

    def right(self, x):
        return x + self.cache.setdefault(x.device, x.new_ones(1))


class BoundToTheOriginal(Base):
    def prepare(self):
        self.head = nn.Linear(1, 1)
        self.call = self.head.forward

    def wrong(self, x):
        return self.call(x)  # BoundToTheOriginal

    def right(self, x):
        return self.head(x)


class MoveThatIsDropped(Base):
    def wrong(self, x):
        mask = torch.ones(len(x), 1, dtype=torch.bool)
        mask.to(x.device)
        return x.masked_fill(~mask, 0)  # MoveThatIsDropped

    def right(self, x):
        return x.masked_fill(~torch.ones(len(x), 1, dtype=torch.bool).to(x.device), 0)


class GpuIndexIntoHostTable(Base):
    def wrong(self, x):
        return x + torch.arange(2.0)[(x > 0).long()]  # GpuIndexIntoHostTable

    def right(self, x):
        return x + torch.arange(2.0, device=x.device)[(x > 0).long()]


class HostGenerator(Base):
    def wrong(self, x):
        return x + torch.rand(1, device=x.device, generator=torch.Generator())  # HostGenerator

    def right(self, x):
        return x + torch.rand(1, device=x.device, generator=torch.Generator(x.device))


class SparseBuiltOnTheHost(Base):
    def wrong(self, x):
        return torch.sparse.mm(torch.eye(len(x)).to_sparse(), x)  # SparseBuiltOnTheHost

    def right(self, x):
        return torch.sparse.mm(torch.eye(len(x), device=x.device).to_sparse(), x)


class HostClassWeights(Task):
    def __init__(self, fixed=False):
        super().__init__()
        weights = torch.tensor([1.0, 2.0, 3.0])  # made HostClassWeights
        if fixed:
            self.register_buffer("weights", weights)
        else:
            self.weights = weights

    def step(self, model, batch):
        x, y = batch
        logits = model(x)
        loss = F.cross_entropy(logits, y, self.weights, reduction="sum")  # HostClassWeights
        return StepOutput(loss, len(y), logits, y)
