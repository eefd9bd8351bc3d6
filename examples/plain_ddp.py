"""An ordinary DDP program, which knows nothing of this project. To run it without GPUs:

python -m trainer.rehearse -- torchrun --nproc-per-node 2 examples/plain_ddp.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")

net = nn.Sequential(nn.Linear(20, 64), nn.SyncBatchNorm(64), nn.ReLU(), nn.Linear(64, 2))
model = nn.parallel.DistributedDataParallel(net.cuda(), device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(10):
    x = torch.randn(32, 20).cuda()
    y = (x[:, 0] > 0).long()  # Add .cpu() here, or .to("cuda:0"), to see a device bug.
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.3f}")

dist.destroy_process_group()
