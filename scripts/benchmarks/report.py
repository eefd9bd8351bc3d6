"""Printing results as Markdown."""

import os
import platform
from statistics import geometric_mean

import torch

__all__ = ["geometric_mean", "machine", "print_table"]


def machine(device="cpu"):
    is_gpu = torch.device(device).type == "cuda"
    name = torch.cuda.get_device_name(device) if is_gpu else f"{platform.machine()} CPU"
    threads = f"{torch.get_num_threads()} thread(s) of {os.cpu_count()} cores"
    return f"{name}, {threads}, torch {torch.__version__}"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()
