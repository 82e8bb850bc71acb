"""A tiny result for each task. None needs PyTorch, and each is made once for all tests."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import trtfuse
from tests.support.repositories import LIMIT, USUAL_NAMES, WORDS, add_modules, fix_sizes, repository, write_json
from tests.support.seq2seq import STORED

WIDTH = 32
PROMPTS = {"query": "w20 ", "document": "w21 w22 "}
LABELS = ["sad", "calm", "хорошо"]
POISON = "w39"  # in the "poisoned" embedder, its embedding is NaN
_AS_STATES = {**USUAL_NAMES, "pooled": "last_hidden_state"}


@functools.cache
def tiny(kind, layout="packed"):
    """`layout` is "packed", "padded" or "static"."""
    if kind == "generator":
        return trtfuse.optimize(STORED / "t5", task="generate", verify=False)
    with tempfile.TemporaryDirectory() as name:
        options = _KINDS[kind](folder := Path(name))
        if layout == "static":
            fix_sizes(folder / "model.onnx", batch=3, seq=LIMIT)
        varlen = "packed" if layout == "packed" else "off"
        return trtfuse.optimize(folder / "model.onnx", varlen=varlen, verify=False, **options)


@functools.cache
def session_of(kind, layout="packed"):
    return trtfuse.load(tiny(kind, layout), threads=1)


def embedder_source(folder):
    """It pools by the mean, does not normalize, and has `PROMPTS`."""
    add_modules(repository(folder), ("Pooling", {"pooling_mode_mean_tokens": True}))
    write_json(folder / "config_sentence_transformers.json", {"prompts": PROMPTS})
    return folder


def _embedder(folder):
    embedder_source(folder)
    return {"pooling": "auto"}


def _poisoned(folder):
    model = onnx.load(embedder_source(folder) / "model.onnx")
    table = next(tensor for tensor in model.graph.initializer if tensor.dims == [len(WORDS), WIDTH])
    values = numpy_helper.to_array(table).copy()
    values[WORDS.index(POISON)] = np.nan
    table.CopyFrom(numpy_helper.from_array(values, table.name))
    onnx.save(model, folder / "model.onnx")
    return {"pooling": "auto"}


def _tokens(folder):
    embedder_source(folder)
    return {"pooling": "tokens"}


def _sparse(folder):
    _with_head(folder, "tokens", "BertForMaskedLM", logits=[len(WORDS)])
    return {"pooling": "splade"}


def _with_head(folder, head, architecture, labels=(), scale=1, **outputs):
    """Each output is a projection of the encoder's, with that shape for each token or text."""
    model = onnx.load(repository(folder, _AS_STATES, head=head) / "model.onnx")
    states, rng = model.graph.output.pop().name, np.random.default_rng(1)
    for name, shape in outputs.items():
        weight = scale * rng.normal(size=[WIDTH, *shape]) / WIDTH**0.5
        model.graph.initializer.append(numpy_helper.from_array(weight.astype(np.float32), f"to_{name}"))
        model.graph.node.append(helper.make_node("MatMul", [states, f"to_{name}"], [name]))
        rows = ["batch", "seq"] if head == "tokens" else ["batch"]
        model.graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, rows + shape))
    onnx.save(model, folder / "model.onnx")
    names = {"id2label": dict(enumerate(labels))} if labels else {}
    write_json(folder / "config.json", {"architectures": [architecture], **names})
    return {}


def _labelled(head, architecture, labels, scale=1):
    return lambda folder: _with_head(folder, head, architecture, labels, scale, logits=[len(labels)])


_KINDS = {
    "embedder": _embedder,
    "poisoned": _poisoned,
    "tokens": _tokens,
    "sparse": _sparse,
    # Its logits are so large that several sigmoids round to 1.
    "reranker": _labelled("mean", "BertForSequenceClassification", ["relevant"], scale=100),
    "gentle reranker": _labelled("first", "BertForSequenceClassification", ["relevant"]),
    "classifier": _labelled("mean", "BertForSequenceClassification", LABELS),
    "unnamed": _labelled("mean", "BertModel", LABELS),
    "tagger": _labelled("tokens", "BertForTokenClassification", ["O", "B-PER", "I-PER", "B-LOC"]),
    "reader": lambda folder: _with_head(folder, "tokens", "BertForQuestionAnswering", start_logits=[], end_logits=[]),
}
