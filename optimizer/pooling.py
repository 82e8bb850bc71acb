"""Read a source and, if the settings ask for it, give it a pooling head. Everything after this sees one graph."""

import contextlib
import os
from dataclasses import replace

from onnx import TensorProto

from trtfuse.passes.ir.signature import Padding

from .checkpoints.configs import is_embedder
from .checkpoints.named import read_named, repository_of
from .checkpoints.pooling_graph import EMBEDDING, with_head
from .checkpoints.pooling_modules import Head, Normalize, read_head
from .checkpoints.repository import Repository
from .compiler.pipeline import fuse
from .errors import Error, Unsupported
from .formats.metadata import read_metadata
from .onnx_model.light_model import LightModel
from .onnx_model.read import Model
from .options import Settings
from .result import read_source

_STATES, _MASK = ("last_hidden_state", "token_embeddings"), "attention_mask"


def read_with_pooling(model: Model, settings: Settings, repository: Repository | None = None) -> LightModel:
    """`repository` is that of `model`, if it is open already."""
    pooling = None if settings.pooling == "none" else settings.pooling
    if isinstance(model, str | os.PathLike):
        repository = repository or repository_of(model)
        source = read_named(model, repository, pooling is not None, settings.progress)
    else:
        source = read_source(model)
    if pooling is None:
        return without_pooling(source, repository, settings)
    return with_pooling(source, pooling, repository, settings.normalize)


def without_pooling(source: LightModel, repository: Repository | None, settings: Settings) -> LightModel:
    """The source as it is. Unless the user declined pooling, a note says where it would apply."""
    if settings.normalize:
        if not (earlier := read_metadata(source.proto)) or not earlier.pooling:
            raise Error("normalize applies to pooled vectors; give --pooling mean, cls, last or max with it")
        return with_pooling(source, earlier.pooling, repository, normalize=True)
    outputs = [info.name for info in source.proto.graph.output]
    if repository and settings.pooling is None and EMBEDDING not in outputs and set(outputs) & set(_STATES):
        with contextlib.suppress(Error):  # files that are not needed cannot fail the run
            mode = "auto" if is_embedder(repository) else "mean, cls, last or max"
            source.notes.append(
                f"the output has a row for each token; --pooling {mode} gives an embedding of each text"
            )
    return source


def with_pooling(source: LightModel, pooling: str, repository: Repository | None, normalize: bool) -> LightModel:
    if earlier := read_metadata(source.proto):
        if earlier.pooling == pooling and (earlier.normalize or not normalize):
            return source
        step = "normalize" if earlier.pooling == pooling else "pooling"
        raise Unsupported(f"this model is optimized already, and {step} joins a graph before that; give its source")
    if pooling == "auto" and repository is None:
        raise Error("pooling auto follows a repository's modules; give its folder or id, or mean, cls, last or max")
    head = read_head(repository) if pooling == "auto" and repository else Head([pooling])
    if normalize and not (head.steps and isinstance(head.steps[-1], Normalize)):
        head = replace(head, steps=[*head.steps, Normalize()])
    text = source.text and replace(source.text, pools_prompt=head.pools_prompt, pads_on_left=False)
    if text:
        text.prompt()  # raises if the default prompt is one that cannot be pooled
    model = with_head(source, head, *(_by_usual_names(source) or _by_analysis(source)))
    return replace(model, text=text, pooling=pooling, normalize=normalize, is_for_text=True)


def _by_usual_names(source: LightModel) -> tuple[str, list[int], int, Padding] | None:
    """The output to pool, its permutation to [batch, seq, width], that width, and what marks padding."""
    masks = [info.type.tensor_type for info in source.inputs if info.name == _MASK]
    if not masks or len(masks[0].shape.dim) != 2 or masks[0].elem_type not in (TensorProto.INT64, TensorProto.INT32):
        return None
    for info in source.proto.graph.output:
        dims = info.type.tensor_type.shape.dim
        if info.name in _STATES and len(dims) == 3 and dims[2].dim_value > 0:
            return info.name, [0, 1, 2], dims[2].dim_value, Padding(_MASK)
    return None


def _by_analysis(source: LightModel) -> tuple[str, list[int], int, Padding]:
    """The same for any other export, at the cost of fusing it once more."""
    found = fuse(source, Settings()).source
    states = {name: t for name, t in found.token_outputs.items() if len(t.rest) == 1 and t.dtype.kind not in "iub"}
    names = [name for name in states if name in _STATES] or [name for name in states if "logits" not in name]
    if len(names) != 1:
        outputs = ", ".join(info.name for info in source.proto.graph.output)
        advice = f"export the encoder with its output named {_STATES[0]}"
        raise Unsupported(
            f"pooling needs one output with a vector for each token, and the model has {outputs}; {advice}"
        )
    if not found.signature.paddings:
        raise Unsupported("pooling needs an input that marks padding, and the model's attention reads none")
    return names[0], list(states[names[0]].order), states[names[0]].rest[0], found.signature.paddings[0]
