"""A run's evaluations in its folder: as CSV, and as TensorBoard events."""

from pathlib import Path

from trainer import events
from trainer.errors import ConfigError, require_extra, require_whole_number
from trainer.reporting.tables import append_row, columns_of, write_records


def folder_of(event: events.RunStart, callback: events.Callback) -> Path:
    if event.folder is None:
        raise ConfigError(f"{type(callback).__name__} writes files; give the Trainer a folder=")
    event.folder.mkdir(parents=True, exist_ok=True)
    return event.folder


class History(events.Callback):
    """`history.csv`. A resume starts from its checkpoint's rows, so none is lost or doubled."""

    def on_run_start(self, event: events.RunStart) -> None:
        self.path, self.rows = folder_of(event, self) / "history.csv", list(event.history)
        self.columns = columns_of(self.rows)
        if self.rows:
            write_records(self.path, self.rows)
        else:
            self.path.unlink(missing_ok=True)

    def on_evaluation(self, event: events.Evaluation) -> None:
        self.rows.append(event.row)
        if event.row.keys() <= set(self.columns) and self.path.exists():
            append_row(self.path, map(event.row.get, self.columns))
        else:
            self.columns = columns_of(self.rows)
            write_records(self.path, self.rows)


class TensorBoard(events.Callback):
    """Each evaluation, and the loss of one step in `every`, under `tensorboard/`."""

    def __init__(self, every: int = 50) -> None:
        require_extra("tensorboard", "logger=tensorboard", "tensorboard")
        require_whole_number("logger.every", every)
        self.every = every

    def on_run_start(self, event: events.RunStart) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides what a killed run wrote after its last checkpoint.
        folder = folder_of(event, self) / "tensorboard"
        self.writer = SummaryWriter(str(folder), purge_step=event.step + 1)

    @property
    def samples_every(self) -> int:
        return self.every

    @events.samples_steps
    def on_step(self, event: events.Step) -> None:
        if event.step % self.every == 0:
            self.writer.add_scalar("step/loss", event.loss.item(), event.step)
            self.writer.add_scalar("step/lr", event.lr, event.step)

    def on_evaluation(self, event: events.Evaluation) -> None:
        for name, value in event.row.items():
            if name.startswith(("train_", "val_")) and name != "val_rows":
                self.writer.add_scalar(name.replace("_", "/", 1), value, event.step)

    def on_run_end(self, event: events.RunEnd) -> None:
        self.writer.close()
