"""The server beside one bulk `embed` call and a plain server: python -m benchmarks.serving.race [MODEL]

Each client sends one text a request, as the `openai` package does, and waits for its vector. The clients run on the
same cores as the servers.
"""

import asyncio
import base64
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import trtfuse
from benchmarks.serving.client import Connection, running
from benchmarks.text.corpus import corpora
from trtfuse.timing import interleaved

CLIENTS, ROUNDS, PLAIN_TEXTS, LONE_TEXTS = 32, 5, 256, 300
Embed = Callable[[list[str]], np.ndarray]


def over_http(loop: asyncio.Runner, port: int, path: str, clients: int) -> Embed:
    connections = [loop.run(Connection.to(port)) for _ in range(clients)]

    async def embed(texts: list[str]) -> np.ndarray:
        vectors, waiting = [None] * len(texts), iter(enumerate(texts))

        async def client(connection: Connection) -> None:
            for index, text in waiting:
                status, body = await connection.ask(
                    path, {"input": [text], "model": "any", "encoding_format": "base64"}
                )
                assert status == 200, body
                vectors[index] = np.frombuffer(base64.b64decode(json.loads(body)["data"][0]["embedding"]), "<f4")

        await asyncio.gather(*map(client, connections))
        return np.array(vectors)

    return lambda texts: loop.get_loop().run_until_complete(embed(texts))


def throughput(contenders: dict[str, Embed], texts: list[str]) -> None:
    """The plain server gets fewer texts, for time. They are evenly spread, and its rate is scaled by characters."""
    wanted, rates = contenders["embed"](texts), {name: [] for name in contenders}
    for number in range(ROUNDS + 1):  # turns, so that a change of load affects all alike. The first warms up.
        for name in np.roll(list(contenders), number):
            step = len(texts) // PLAIN_TEXTS if name.startswith("plain") else 1
            start = time.perf_counter()
            vectors = contenders[name](texts[::step])
            took = time.perf_counter() - start
            rates[name].append(len(texts) * len("".join(texts[::step])) / len("".join(texts)) / took)
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
            np.testing.assert_allclose(vectors, wanted[::step], atol=1e-4)
    medians = {name: np.median(own[1:]) for name, own in rates.items()}
    print("  texts a second:", ", ".join(f"{name} {rate:.0f}" for name, rate in medians.items()))
    plain = max(rate for name, rate in medians.items() if name.startswith("plain"))
    ratios = (
        f"{medians['serve'] / medians['embed']:.2f} of embed, {medians['serve'] / plain:.2f}x the faster plain server"
    )
    print(f"  {CLIENTS} clients: {ratios}", flush=True)


def latency(embed: Embed, serve: Embed, texts: list[str]) -> None:
    contenders = {"embed": lambda index: embed([texts[index]]), "serve": lambda index: serve([texts[index]])}
    seconds = interleaved(contenders, runs=LONE_TEXTS, warm_up=20)
    own, served = (1000 * np.median(seconds[name]) for name in contenders)
    print(f"  a lone request: {served:.2f} ms, {served / own:.2f}x the {own:.2f} ms of embed", flush=True)


def main(model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    with tempfile.TemporaryDirectory() as folder:
        trtfuse.optimize(model).save(path := Path(folder, "model.onnx"))
        with (
            trtfuse.load(path) as session,
            running("trtfuse", "serve", path, "--port", 0) as ours,
            running("benchmarks.serving.plain", model) as plain,
            asyncio.Runner() as loop,
        ):

            def embed(texts: list[str]) -> np.ndarray:
                return session.embed(texts, normalize=True)

            for kind, texts in corpora().items():
                print(f"{model} on {len(texts)} {kind}")
                contenders = {"embed": embed, "serve": over_http(loop, ours.port, "/v1/embeddings", CLIENTS)}
                for way in ("serial", "threads"):
                    contenders[f"plain {way}"] = over_http(loop, plain.port, f"/{way}", CLIENTS)
                throughput(contenders, texts)
                latency(embed, over_http(loop, ours.port, "/v1/embeddings", clients=1), texts)


if __name__ == "__main__":
    main(*sys.argv[1:])
