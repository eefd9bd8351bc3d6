"""Times one served row: encoded in ONNX Runtime, and raw through `load_model`.

With --baseline, another checkout's `load_model` takes turns with this one's, each in its own
process and on a model that it trained itself.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ROWS, SERVED = 5000, 200
FEW = "data.roles={I1:log,I2:buckets,C1:id,C2:id,C5:id,C6:id,*:ignore}"
CASES = {
    "DeepFM, 6 columns": ("model=deepfm", FEW),
    "DeepFM, 39 columns": ("model=deepfm", "data.roles={I*:log,C*:id}"),
    "Linear, 39 hashed columns": ("data.roles={I*:log,C*:id}", "data.hash_features=262144"),
}


def command(checkout, folder, *arguments):
    line = [sys.executable, "-m", "trainer", *arguments, f"hydra.run.dir={folder}"]
    variables = os.environ | {"PYTHONPATH": str(checkout)}
    done = subprocess.run(line, cwd=folder.parent, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)


def serve(checkout, run, exported, rows, connection):
    """Answer the name of each way of serving with its median time for a row."""
    sys.path.insert(0, str(checkout))
    import logging

    import torch

    from trainer import load_model

    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    model = load_model(run)
    ways = {"raw": (model.scores, [[row] for row in rows])}
    if exported:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(exported / "model.onnx", options)
        ways["onnx"] = (lambda x: session.run(None, x)), [model.encode([row]) for row in rows]
        ways["both"] = (lambda row: session.run(None, model.encode([row]))), rows
    for way in iter(connection.recv, None):
        function, requests = ways[way]
        seconds = []
        for request in requests:
            start = time.perf_counter()
            function(request)
            seconds.append(time.perf_counter() - start)
        connection.send(statistics.median(seconds))


def measure(folder, log, rows, options, baseline, rounds):
    """Return the milliseconds for each way, by checkout."""
    context, servers, ways = multiprocessing.get_context("spawn"), {}, []
    for name, checkout in {"ours": ROOT, **({"baseline": baseline} if baseline else {})}.items():
        run, exported = folder / name, folder / "exported" if name == "ours" else None
        data = "data=table", f"data.train={log}", "data.label=Label", "device_ids=[]"
        if not run.exists():
            command(checkout, run, *data, *options, "trainer.max_epochs=1")
        if exported and not exported.exists():
            command(checkout, exported, "mode=export", f"checkpoint={run}")
        servers[name], theirs = context.Pipe()
        context.Process(target=serve, args=(checkout, run, exported, rows, theirs)).start()
        theirs.close()
        ways += [(name, way) for way in (("raw", "onnx", "both") if exported else ("raw",))]
    times = {each: [] for each in ways}
    for _ in range(rounds + 1):
        for name, way in ways:
            servers[name].send(way)
            times[name, way].append(servers[name].recv())
    for server in servers.values():
        server.send(None)
    return {each: 1000 * statistics.median(seconds[1:]) for each, seconds in times.items()}


def main():
    import pyarrow.csv
    from benchmarks.click_log import write_log
    from benchmarks.report import machine, print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=lambda text: Path(text).resolve(), metavar="FOLDER")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep and reuse models here")
    arguments = parser.parse_args()
    table = []
    with tempfile.TemporaryDirectory() as scratch:
        home = (arguments.keep or Path(scratch)).resolve()
        home.mkdir(exist_ok=True)
        write_log(log := home / "log.csv", ROWS)
        rows = pyarrow.csv.read_csv(log).slice(0, SERVED).to_pylist()
        for number, (name, options) in enumerate(CASES.items()):
            (folder := home / str(number)).mkdir(exist_ok=True)
            times = measure(folder, log, rows, options, arguments.baseline, arguments.rounds)
            cells = [f"{times['ours', way]:.3f}" for way in ("onnx", "both", "raw")]
            if before := times.get(("baseline", "raw")):
                cells += [f"{before:.3f}", f"{times['ours', 'raw'] / before:.2f}"]
            table.append([name, *cells])
    print(f"Milliseconds for one row. {machine()}\n")
    header = ["Model", "ONNX Runtime", "`encode`, then ONNX Runtime", "`scores`"]
    print_table(header + ["The baseline's `scores`", "Ratio"] * bool(arguments.baseline), table)


if __name__ == "__main__":
    main()
