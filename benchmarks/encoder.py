"""A BERT of any size as ONNX, spelled as an exporter would, without needing one."""

import sys
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx

from trtfuse.onnx_model.light_model import LightModel

Weights = Callable[[str, tuple[int, ...]], np.ndarray]  # by the name and shape that `transformers` gives it


class Config(NamedTuple):
    layers: int = 12
    hidden: int = 768
    heads: int = 12
    vocab: int = 30522
    positions: int = 512


def random_weights(name: str, shape: tuple[int, ...]) -> np.ndarray:
    noise = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
    return (noise - 0.5) * np.float32(0.07) + name.endswith("LayerNorm.weight")


def encoder(config: Config, weights: Weights = random_weights) -> LightModel:
    hidden, stored, lines = config.hidden, {}, []

    def add(expression: str) -> str:
        lines.append(f"t{len(lines)} = {expression}")
        return f"t{len(lines) - 1}"

    def weight(name: str, *shape: int, transposed: bool = False) -> str:
        key = name.replace(".", "_")
        stored[key] = np.ascontiguousarray(weights(name, shape).T) if transposed else weights(name, shape)
        return key

    def dense(x: str, name: str, height: int, width: int) -> str:
        product = add(f"MatMul({x}, {weight(f'{name}.weight', width, height, transposed=True)})")
        return add(f"Add({product}, {weight(f'{name}.bias', width)})")

    def norm(x: str, y: str, name: str) -> str:
        gamma, beta = (weight(f"{name}.LayerNorm.{part}", hidden) for part in ("weight", "bias"))
        return add(f"LayerNormalization<epsilon = 1e-12>({add(f'Add({x}, {y})')}, {gamma}, {beta})")

    def by_head(x: str, name: str, perm: list[int]) -> str:
        return add(f"Transpose<perm = {perm}>({add(f'Reshape({dense(x, name, hidden, hidden)}, split)')})")

    lookups = (
        ("word", config.vocab, "input_ids"),
        ("token_type", 2, "token_type_ids"),
        ("position", config.positions, "positions"),
    )
    rows = [
        add(f"Gather({weight(f'embeddings.{kind}_embeddings.weight', n, hidden)}, {ids})") for kind, n, ids in lookups
    ]
    x = norm(add(f"Add({rows[0]}, {rows[1]})"), rows[2], "embeddings")
    for layer in (f"encoder.layer.{index}" for index in range(config.layers)):
        parts = (("query", [0, 2, 1, 3]), ("key", [0, 2, 3, 1]), ("value", [0, 2, 1, 3]))
        q, k, v = (by_head(x, f"{layer}.attention.self.{part}", perm) for part, perm in parts)
        scores = add(f"Mul({add(f'MatMul({q}, {k})')}, scale)")
        probabilities = add(f"Softmax<axis = -1>({add(f'Add({scores}, bias)')})")
        context = add(f"Transpose<perm = [0, 2, 1, 3]>({add(f'MatMul({probabilities}, {v})')})")
        attended = dense(add(f"Reshape({context}, join)"), f"{layer}.attention.output.dense", hidden, hidden)
        x = norm(attended, x, f"{layer}.attention.output")
        inner = add(f"Gelu({dense(x, f'{layer}.intermediate.dense', hidden, 4 * hidden)})")
        x = norm(dense(inner, f"{layer}.output.dense", 4 * hidden, hidden), x, f"{layer}.output")

    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        bert (int64[batch, seq] input_ids, int64[batch, seq] attention_mask, int64[batch, seq] token_type_ids)
            => (float[batch, seq, {hidden}] last_hidden_state)
        <int64[4] split = {{0, 0, {config.heads}, -1}}, int64[3] join = {{0, 0, -1}}, int64[2] middle = {{1, 2}},
         int64 zero = {{0}}, int64 one = {{1}}, float shown = {{0}}, float hidden = {{-1e9}},
         float scale = {{{(hidden // config.heads) ** -0.5}}}>
        {{
            sizes = Shape(input_ids)  length = Gather(sizes, one)  positions = Range(zero, length, one)
            real = Cast<to = 9>(attention_mask)  fill = Where(real, shown, hidden)  bias = Unsqueeze(fill, middle)
            {" ".join(lines)}
            last_hidden_state = Identity({x})
        }}""")
    return with_weights(model, stored)


def with_weights(model: onnx.ModelProto, stored: dict[str, np.ndarray]) -> LightModel:
    for name, value in stored.items():
        if value.size <= 1024:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        else:
            model.graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT, dims=value.shape)
    return LightModel(model, {name: value for name, value in stored.items() if value.size > 1024})


if __name__ == "__main__":  # PATH LAYERS HIDDEN HEADS VOCAB
    encoder(Config(*map(int, sys.argv[2:]))).save(sys.argv[1])
