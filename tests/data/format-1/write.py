"""Write the files of one commit, and what that commit computes with them. Run it here, with that commit's trtfuse:

PYTHONPATH=CHECKOUT/build/tree python write.py COMMIT
"""

import json
import subprocess
import sys
from pathlib import Path

import trtfuse

ENCODER, EMBEDDER, RERANKER = "sources/encoder.onnx", "sources/embedder", "sources/reranker"
INPUTS = {"ids": [[3, 1, 4, 15], [9, 2, 0, 0]], "mask": [[1, 1, 1, 1], [1, 1, 0, 0]]}
TEXTS = ["w9 w8 w30", "", "é 雨 🙂 unheard", " ".join(f"w{number}" for number in range(7, 40))]
PAIRS = [[TEXTS[0], text] for text in TEXTS]
RUN = [("run", {"inputs": INPUTS})]
RUN_RERANKER = [("run", {"inputs": {"input_ids": INPUTS["ids"], "attention_mask": INPUTS["mask"]}})]
EMBED = [("embed", {"texts": TEXTS}), ("embed", {"texts": TEXTS, "prompt_name": "query"})]
SCORE = [("score", {"pairs": PAIRS})]

# By file: the source, the command that writes it, and the calls to record.
FILES = {
    "padded.onnx": (ENCODER, "optimize", RUN),
    "packed.onnx": (ENCODER, "optimize --varlen packed", RUN),
    "inside.onnx": (ENCODER, "optimize --varlen inside", RUN),
    "fp16.onnx": (ENCODER, "optimize --precision fp16 --varlen packed", RUN),
    "native.onnx": (ENCODER, "optimize --target native --varlen packed", RUN),
    "first-token.onnx": (f"{RERANKER}/model.onnx", "optimize --varlen packed", RUN_RERANKER),
    "native.plan": (ENCODER, "build --precision fp32 --target native --varlen packed --gpu sm_89", []),
    "repository": (ENCODER, "deploy --name encoder", RUN),
}
SINCE_2BA0A4C = {
    "int8.onnx": (ENCODER, "optimize --quantize int8", RUN),
    "embedder.onnx": (EMBEDDER, "optimize --pooling mean --varlen packed", EMBED),
    "reranker.onnx": (RERANKER, "optimize --varlen off", SCORE),
    "embedder.plan": (EMBEDDER, "build --precision fp32 --pooling mean --varlen packed --gpu sm_89", []),
    "text-repository": (EMBEDDER, "deploy --name embedder --pooling mean", EMBED[:1]),
}


def command(*arguments):
    subprocess.run([sys.executable, "-m", "trtfuse", *map(str, arguments)], check=True)


def recorded(session, method, arguments):
    found = getattr(session, method)(**arguments)
    outputs = {name: value.tolist() for name, value in found.items()} if method == "run" else found.tolist()
    return {"method": method, "arguments": arguments, "outputs": outputs}


def write(folder):
    folder.mkdir()
    files, calls = FILES if folder.name == "2ba0a4c" else FILES | SINCE_2BA0A4C, {}
    for name, (source, flags, asked) in files.items():
        verb, *options = flags.split()
        if name in ("fp16.onnx", "int8.onnx", "embedder.onnx", "native.plan"):
            options += ["--report", folder / f"{name}.report.json"]
        command(verb, source, "-o", folder / name, *options)
        if verb == "build":
            (folder / name).unlink()  # it has 2 MB, and only a GPU runs it
        else:
            path = next((folder / name).rglob("fused.onnx")) if verb == "deploy" else folder / name
            with trtfuse.load(path) as session:
                calls[name] = [recorded(session, method, arguments) for method, arguments in asked]
    command("check", ENCODER, "--expect", folder / "counts.json", "--update")
    (folder / "calls.json").write_text(json.dumps(calls) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
