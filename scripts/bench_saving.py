"""How long a save holds the loop, and what memory it takes to go back to the best weights.

scripts/python scripts/bench_saving.py

The peak memory is read from Linux's /proc.
"""

import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
from benchmarks.report import machine, print_table
from benchmarks.workload import make_data

import trainer
from trainer.placement import tensors_in

WIDTH, HIDDEN, BATCH = 1_000_000, 64, 256
SAVES, STEPS_BETWEEN = 7, 60


def peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def clone_seconds(tensors):
    start = time.perf_counter()
    copies = [tensor.clone() for tensor in tensors]
    seconds = time.perf_counter() - start
    del copies  # Freeing them is not timed.
    return seconds


class Stopwatch(trainer.Callback):
    """Times the gaps between steps. One with a save in it counts whole, with its step."""

    def __init__(self, last):
        self.last, self.saves_begun, self.inodes = last, 0, [None]
        self.clones, self.holds, self.steps_beside, self.steps_alone = [], [], [], []
        self.gaps = []  # The list that the next gap belongs in.
        self.since = time.perf_counter()

    def on_step(self, event):
        self.gaps.append(time.perf_counter() - self.since)
        phase = event.step % STEPS_BETWEEN
        if phase == 0:
            state = tensors_in([event.model.state_dict(), event.optimizer.state_dict()])
            self.state_bytes = sum(tensor.nbytes for tensor in state)
            self.clones.append(clone_seconds(state))
            self.saves_begun += 1
            self.gaps = self.holds
        elif phase < STEPS_BETWEEN // 2:
            self.gaps = [] if self.has_finished_saving() else self.steps_beside
        else:
            while not self.has_finished_saving():
                time.sleep(0.1)
            self.gaps = self.steps_alone
        self.since = time.perf_counter()

    def has_finished_saving(self):
        if self.last.exists() and (inode := self.last.stat().st_ino) != self.inodes[-1]:
            self.inodes.append(inode)
        return len(self.inodes) > self.saves_begun

    def on_evaluation(self, event):
        """The only one. The final save and restoring the best follow it."""
        # The peak starts again from what is in use now, or the saves' copies would hide a rise.
        Path("/proc/self/clear_refs").write_text("5")
        self.memory_before, self.since = peak_memory(), time.perf_counter()

    def on_run_end(self, event):
        self.ending = time.perf_counter() - self.since
        self.memory_added = peak_memory() - self.memory_before


def measure(folder):
    x, y = make_data(WIDTH)
    train, val = trainer.SparseDataset(x, y), trainer.SparseDataset(x[:BATCH], y[:BATCH])
    watch = Stopwatch(folder / "checkpoints/last.pt")
    trainer.Trainer(
        trainer.models.MLP(WIDTH, 1, [HIDDEN]),
        trainer.tasks.Classification(),
        device_ids=[],
        callbacks=[watch],
        folder=folder,
        checkpoint_every=STEPS_BETWEEN,
        max_steps=(SAVES + 1) * STEPS_BETWEEN - 1,
    ).fit(trainer.SparseLoader(train, BATCH, shuffle=True), trainer.SparseLoader(val, BATCH))
    return watch


def milliseconds(times):
    return f"{statistics.median(times) * 1e3:,.1f} ms" if times else "none taken"


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        watch = measure(Path(folder))
    ratios = [hold / clone for hold, clone in zip(watch.holds, watch.clones, strict=True)]
    ratio = f"{statistics.median(ratios):.2f}x, at worst {max(ratios):.2f}x"
    share = watch.memory_added / watch.memory_before
    memory = f"{share:.1%}: {watch.memory_added / 1e6:.0f} of {watch.memory_before / 1e6:,.0f} MB"
    print(f"{machine()}. The state is {watch.state_bytes / 1e6:.0f} MB.\n")
    rows = [
        ["Cloning the state's tensors", milliseconds(watch.clones), ""],
        ["A save and the step after it", milliseconds(watch.holds), ""],
        ["That against the clone", ratio, "at most 2x"],
        ["A step beside a write", milliseconds(watch.steps_beside), ""],
        ["A step alone", milliseconds(watch.steps_alone), ""],
        ["The final save, of both files, and restoring the best", f"{watch.ending:.2f} s", ""],
        ["What those add to the peak memory", memory, "under 10%"],
    ]
    print_table(["Measure", "Result", "Target"], rows)


if __name__ == "__main__":
    main()
