"""Good, bad and abandoned requests, all mixed: python -m benchmarks.serving.load [MODEL [REQUESTS]]

It fails if any answer differs from that of `embed`, if a bad request gets another status than its own, or if the
server's memory grows after the first quarter of the requests. It needs Linux, to read that memory.
"""

import asyncio
import base64
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random

import numpy as np

import trtfuse
from benchmarks.serving.client import Connection, running
from benchmarks.text.corpus import corpora

CLIENTS, READINGS, PAYLOAD_LIMIT = 48, 20, 200_000
TOLERANCE = 1e-5  # of a unit vector's values. Batches of other shapes sum in another order.
MOST_GROWTH = 0.01  # of the resident memory
BAD = [
    ("/embed", b'{"inputs": "unfinished', 400),
    ("/embed", b'{"inputs": "half \\ud83d of a character"}', 400),
    ("/embed", b'{"inputs": "\xff\xfe"}', 400),
    ("/embed", b'{"unknown": ' + b"[" * 50_000, 400),
    ("/embed", {"inputs": []}, 400),
    ("/embed", {"inputs": ["good", ""]}, 400),
    ("/embed", {"inputs": {"a": 1}}, 422),
    ("/embed", {"inputs": ["a"] * 3000}, 422),
    ("/embed", {"inputs": "a", "dimensions": 0}, 422),
    ("/embed", {"inputs": "a", "prompt_name": "none such"}, 422),
    ("/embed", {"inputs": ["good", "long " * 9000], "truncate": False}, 422),
    ("/embed", {"inputs": [1, 2**31]}, 422),
    ("/embed", {"inputs": "a" * PAYLOAD_LIMIT}, 413),
    ("/v1/embeddings", {"input": [[9906, 1917]]}, 422),
    ("/rerank", {"query": "a", "texts": ["b"]}, 424),
    ("/nowhere", {}, 404),
]


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def from_openai(reply: dict) -> np.ndarray:
    return np.array([np.frombuffer(base64.b64decode(one["embedding"]), "<f4") for one in reply["data"]])


class Load:
    def __init__(self, port: int, texts: list[str], vectors: np.ndarray) -> None:
        self._port, self._texts, self._vectors = port, texts, vectors
        self.counts: Counter[str] = Counter()
        self.largest_error = 0.0
        self.megabytes: list[float] = []

    async def run(self, requests: int) -> None:
        numbers = iter(range(requests))
        await asyncio.gather(*(self._client(numbers, requests // READINGS) for _ in range(CLIENTS)))
        connection = await Connection.to(self._port)
        assert (await connection.ask("/health"))[0] == 200
        await self._good(connection, Random(0))
        assert await self._metric(connection, "te_queue_size") == 0
        self.counts["dropped by the server"] = int(await self._metric(connection, 'te_request_failure{err="gone"}'))

    async def _client(self, numbers: Iterator[int], between_readings: int) -> None:
        connection = await Connection.to(self._port)
        for number in numbers:
            random = Random(number)
            kind = random.choices(["good", "bad", "abandoned"], [60, 25, 15])[0]
            await {"good": self._good, "bad": self._bad, "abandoned": self._abandoned}[kind](connection, random)
            self.counts[kind] += 1
            if (number + 1) % between_readings == 0:
                self.megabytes.append(await self._metric(connection, "process_resident_memory_bytes") / 1e6)

    def _chosen(self, random: Random) -> list[int]:
        count = random.choices([1, 2, 8, 100], [850, 120, 28, 2])[0]
        return random.sample(range(len(self._texts)), count)

    async def _good(self, connection: Connection, random: Random) -> None:
        chosen, dimensions = self._chosen(random), random.choice([None, None, 64])
        texts, wanted = [self._texts[index] for index in chosen], unit(self._vectors[chosen, :dimensions])
        read: Callable[..., np.ndarray] = np.array
        path, body = random.choice(["/embed", "/"]), {"inputs": texts, "dimensions": dimensions}
        if random.random() < 0.5:
            path, body = "/v1/embeddings", {"input": texts, "dimensions": dimensions, "encoding_format": "base64"}
            read = from_openai
        status, reply = await connection.ask(path, body)
        assert status == 200, reply
        found = read(json.loads(reply))
        np.testing.assert_allclose(found, wanted, rtol=0, atol=TOLERANCE)
        self.largest_error = max(self.largest_error, float(np.abs(found - wanted).max()))

    async def _bad(self, connection: Connection, random: Random) -> None:
        path, body, wanted = random.choice(BAD)
        status, reply = await connection.ask(path, body)
        assert status == wanted and json.loads(reply)["error"], (status, wanted, reply)

    async def _abandoned(self, _: Connection, random: Random) -> None:
        """The client leaves in the middle of its body, as soon as that is sent, or a little later."""
        connection = await Connection.to(self._port)
        texts = [self._texts[index] for index in self._chosen(random)]
        connection.send("/embed", {"inputs": texts}, withheld=random.choice([0, 0, 5]))
        await asyncio.sleep(random.choice([0, 0.002, 0.05]))
        connection.close()

    async def _metric(self, connection: Connection, name: str) -> float:
        _, text = await connection.ask("/metrics")
        return float(re.search(rf"^{re.escape(name)} (.*)$", text.decode(), re.MULTILINE)[1])


def main(model: str = "sentence-transformers/all-MiniLM-L6-v2", requests: str = "20000") -> None:
    texts = sorted(set(corpora()["sentences"]))
    with tempfile.TemporaryDirectory() as folder:
        trtfuse.optimize(model).save(path := Path(folder, "model.onnx"))
        vectors = trtfuse.load(path).embed(texts)
        with running("trtfuse", "serve", path, "--port", 0, "--payload-limit", PAYLOAD_LIMIT) as server:
            load = Load(server.port, texts, vectors)
            asyncio.run(load.run(int(requests)))
    print(", ".join(f"{count} {kind}" for kind, count in load.counts.items()))
    print(f"Every answer is within {load.largest_error:.1e} of embed's.")
    print("Resident MB:", " ".join(f"{size:.0f}" for size in load.megabytes))
    warm, later = max(load.megabytes[: READINGS // 4]), max(load.megabytes[READINGS // 4 :])
    print(f"The peak is {warm:.1f} MB in the first quarter, and {later:.1f} MB after it.")
    if later > (1 + MOST_GROWTH) * warm:
        raise SystemExit("The memory has grown.")


if __name__ == "__main__":
    main(*sys.argv[1:])
