"""The most requests a second that one server answers, with a model of almost no work.

python -m benchmarks.serving.ceiling. A fast GPU would leave the server at about this rate.
"""

import asyncio
import tempfile
from pathlib import Path

import numpy as np

import trtfuse
from benchmarks.serving.client import running
from benchmarks.serving.race import CLIENTS, over_http
from tests.support.repositories import repository
from trtfuse.timing import interleaved

TEXTS = ["w9 w8 w30 w11 w12"] * 4000


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        trtfuse.optimize(repository(Path(folder)), pooling="mean").save(path := Path(folder, "fused.onnx"))
        with running("trtfuse", "serve", path, "--port", 0, "--threads", 1) as server, asyncio.Runner() as loop:
            embed = over_http(loop, server.port, "/v1/embeddings", CLIENTS)
            seconds = interleaved({"serve": lambda _: embed(TEXTS)}, runs=5, warm_up=1)["serve"]
    print(f"{len(TEXTS) / np.median(seconds):.0f} requests a second, from {CLIENTS} clients with one text each")


if __name__ == "__main__":
    main()
