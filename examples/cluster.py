"""Batch inference on Dask. The model is compiled once, here, and each worker gets it once, kernels and all.

pip install distributed
python examples/cluster.py model.onnx results/ batch1.npz batch2.npz ...

Each .npz file holds the model's inputs by name, at any shape. DASK_SCHEDULER_ADDRESS names a cluster to use;
without it, a local one is started.
"""

import os
import sys
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster, as_completed

import anyshape


def infer(model: anyshape.Model, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return dict(zip((port.name for port in model.outputs), model.run(inputs)))


def run_batches(client: Client, model: anyshape.Model, folder: Path, batches: list[Path]) -> None:
    folder.mkdir(exist_ok=True)
    shared = client.scatter(model, broadcast=True, hash=False)
    jobs = {client.submit(infer, shared, dict(np.load(path)), pure=False): path for path in batches}
    for job in as_completed(jobs):
        np.savez(folder / f"{jobs[job].stem}.outputs.npz", **job.result())


def main(onnx_path: str, folder: str, *batches: str) -> None:
    work = anyshape.compile(onnx_path, "cpu", threads=1), Path(folder), list(map(Path, batches))
    if address := os.environ.get("DASK_SCHEDULER_ADDRESS"):
        with Client(address) as client:
            run_batches(client, *work)
    else:
        with LocalCluster(host="127.0.0.1", dashboard_address="127.0.0.1:0") as local, Client(local) as client:
            run_batches(client, *work)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 3 else sys.exit(__doc__)
