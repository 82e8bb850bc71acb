"""Check what the README's commands wrote from a wheel: `python -m tests.wheel_check FOLDER`. `.ci/run` calls it."""

import json
import sys
from pathlib import Path

import numpy as np
from openai import OpenAI
from sentence_transformers import SentenceTransformer

import trtfuse
from tests.support.sentences import AWKWARD_TEXTS, SENTENCES, cosines
from tests.support.servers import command


def main(folder):
    folder, texts = Path(folder), [*SENTENCES, *AWKWARD_TEXTS]
    assert Path(trtfuse.__file__).is_relative_to(sys.prefix), f"{trtfuse.__file__} is not the wheel's"
    want = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").encode(texts)
    for name in ("minilm.onnx", "from-onnx.onnx"):
        np.testing.assert_allclose(trtfuse.load(folder / name).embed(texts), want, rtol=0, atol=1e-4, err_msg=name)
    with command("sentence-transformers/all-MiniLM-L6-v2") as server:
        client = OpenAI(base_url=f"{server.url}/v1", api_key="none")
        served = client.embeddings.create(model="minilm", input=list(SENTENCES)).data
    np.testing.assert_allclose([one.embedding for one in served], want[: len(SENTENCES)], rtol=0, atol=1e-4)
    in_int8 = trtfuse.load(folder / "minilm-int8.onnx").embed(texts)
    cosine = cosines(in_int8, want).mean()
    assert cosine >= 0.997, cosine
    np.testing.assert_allclose(np.linalg.norm(in_int8, axis=1), 1, atol=1e-4)
    engine = json.loads((folder / "minilm.engine.json").read_text())  # running it would take a GPU
    assert (engine["precision"], engine["varlen"], engine["text"]["max_length"]) == ("fp16", "packed", 256)
    assert [output["name"] for output in engine["outputs"]] == ["sentence_embedding"]
    print(f"The wheel gives the published vectors within 1e-4, and in INT8 with a mean cosine of {cosine:.4f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
