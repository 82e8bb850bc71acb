"""Choose a source's head, and find the output that it starts from."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from trtfuse.passes.analysis.tokens import Tokens
from trtfuse.passes.ir.signature import Padding

from ..errors import Error, Unsupported
from ..onnx_model.light_model import LightModel
from ..sources.bundle import PUBLISHED, Bundle
from ..sources.configs import modules_of
from ..sources.layout import purpose_of
from ..sources.pooling_modules import EMBEDDING, LOGITS, Head, Normalize, read_head
from ..text.answers import Answers
from .pooling import Start, with_head

_STATES, _MASK = ("last_hidden_state", "token_embeddings"), "attention_mask"
# Gives the outputs that have a row for each token, and the inputs that mark padding. It has to fuse the graph, so it is
# called only for an export whose names do not tell.
Analyse = Callable[[], tuple[Mapping[str, Tokens], Sequence[Padding]]]


def attach(bundle: Bundle, pooling: str | None, normalize: bool, analyse: Analyse) -> Bundle:
    """`pooling` is as the user gave it, or `PUBLISHED`."""
    if bundle.earlier:
        _require_head_already(bundle, pooling, normalize)
        return bundle
    if pooling == PUBLISHED:
        assert bundle.modules is not None
        if len(modules_of(bundle.modules)) > 1:  # a classifier lists none after itself, and keeps its own head
            return _as_published(bundle, normalize, analyse)
    elif pooling not in (None, "none"):
        return _with_pooling(bundle, str(pooling), normalize, analyse)
    if normalize:
        raise _nothing_to_normalize()
    return bundle if pooling == "none" else _with_advice(bundle)


def _require_head_already(result: Bundle, pooling: str | None, normalize: bool) -> None:
    if pooling not in (None, "none", PUBLISHED, result.pooling):
        step = "pooling"
    elif normalize and not result.pooling:
        raise _nothing_to_normalize()
    elif normalize and not result.normalize:
        step = "normalize"
    else:
        return
    raise Unsupported(f"this model is optimized already, and {step} joins a graph before that; give its source")


def _nothing_to_normalize() -> Error:
    return Error("normalize applies to pooled vectors; give --pooling mean, cls, last or max with it")


def _with_advice(bundle: Bundle) -> Bundle:
    """Note where pooling would apply."""
    outputs = {info.name for info in bundle.model.proto.graph.output}
    if bundle.modules is None or EMBEDDING in outputs or outputs.isdisjoint(_STATES):
        return bundle
    with contextlib.suppress(Error):  # files that are not needed cannot fail the run
        if mode := {"embedder": "auto", "plain": "mean, cls, last or max"}.get(purpose_of(bundle.modules)):
            advice = f"--pooling {mode} gives an embedding of each text"
            return _with_note(bundle, f"the output has a row for each token; {advice}")
    return bundle


def _with_note(bundle: Bundle, note: str) -> Bundle:
    return replace(bundle, notes=(*bundle.notes, note))


def _as_published(bundle: Bundle, normalize: bool, analyse: Analyse) -> Bundle:
    assert bundle.modules is not None
    try:
        return _with_pooling(bundle, "auto", normalize, analyse)
    except Unsupported as error:
        if purpose_of(bundle.modules) != "by token" or normalize:
            raise Unsupported(f"{error}; --pooling none gives the outputs from before the modules") from None
        # It has no single answer for a text, so its rows for each token cannot be taken for one.
        return _with_note(bundle, f"the outputs are those from before the modules in modules.json, since {error}")


def _with_pooling(bundle: Bundle, pooling: str, normalize: bool, analyse: Analyse) -> Bundle:
    if pooling != "auto":
        head, bundle = Head([pooling]), _without_modules(bundle, pooling)
    elif bundle.modules is None:
        raise Error("pooling auto follows a repository's modules; give its folder or id, or mean, cls, last or max")
    else:
        head = read_head(bundle.modules)
    if bundle.text_fault:
        raise Unsupported(bundle.text_fault)
    if normalize and head.output != EMBEDDING:
        raise Error("normalize applies to pooled vectors, and this model gives scores")
    if normalize and not (head.steps and isinstance(head.steps[-1], Normalize)):
        head = replace(head, steps=[*head.steps, Normalize()])
        if bundle.answers:
            bundle = replace(bundle, answers=_normalized(bundle.answers))
    if bundle.text:
        bundle = replace(bundle, text=replace(bundle.text, pools_prompt=head.pools_prompt, pads_on_left=False))
    if head.modes or head.steps:
        bundle = replace(bundle, model=with_head(bundle.model, head, _start_of(bundle.model, head, analyse)))
    return replace(bundle, pooling=pooling, normalize=normalize, is_for_text=True)


def _without_modules(bundle: Bundle, pooling: str) -> Bundle:
    """For a pooling of the user's own. The library's answers are then no longer those of the graph."""
    if bundle.answers:
        bundle = replace(bundle, answers=replace(bundle.answers, output=None))
    with contextlib.suppress(Error):
        kinds = [module.kind for module in modules_of(bundle.modules)[1:]] if bundle.modules else []
        if set(kinds) - {"Pooling"}:
            note = f"pooling {pooling} replaces the checkpoint's {', '.join(kinds)}, which auto would apply"
            return _with_note(bundle, note)
    return bundle


def _normalized(answers: Answers) -> Answers:
    examples = []
    for example in answers.examples:
        if example.answer is not None:
            vector = np.array(example.answer)
            example = replace(example, answer=(vector / max(float(np.linalg.norm(vector)), 1e-12)).tolist())
        examples.append(example)
    return replace(answers, examples=examples)


def _start_of(source: LightModel, head: Head, analyse: Analyse) -> Start:
    if head.modes:
        names = (LOGITS,) if head.reads_logits else _STATES
        return _by_usual_names(source, names) or _by_analysis(source, names, analyse)
    for info in source.proto.graph.output:
        dims = info.type.tensor_type.shape.dim
        if info.name == LOGITS and len(dims) == 2 and dims[1].dim_value > 0:
            return Start(LOGITS, dims[1].dim_value)
    raise Unsupported(f"the modules in modules.json take the output {LOGITS} of each text, and the model has none")


def _by_usual_names(source: LightModel, names: tuple[str, ...]) -> Start | None:
    masks = [info.type.tensor_type for info in source.inputs if info.name == _MASK]
    if not masks or len(masks[0].shape.dim) != 2 or masks[0].elem_type not in (TensorProto.INT64, TensorProto.INT32):
        return None
    for info in source.proto.graph.output:
        dims = info.type.tensor_type.shape.dim
        if info.name in names and len(dims) == 3 and dims[2].dim_value > 0:
            return Start(info.name, dims[2].dim_value, padding=Padding(_MASK))
    return None


def _by_analysis(source: LightModel, usual: tuple[str, ...], analyse: Analyse) -> Start:
    token_outputs, paddings = analyse()
    states = {
        name: rows for name, rows in token_outputs.items() if len(rows.rest) == 1 and rows.dtype.kind not in "iub"
    }
    names = [name for name in states if name in usual]
    if not names and LOGITS not in usual:
        names = [name for name in states if LOGITS not in name]
    if len(names) != 1:
        outputs = ", ".join(info.name for info in source.proto.graph.output)
        advice = f"export the encoder with its output named {usual[0]}"
        raise Unsupported(
            f"pooling needs one output with a vector for each token, and the model has {outputs}; {advice}"
        )
    if not paddings:
        raise Unsupported("pooling needs an input that marks padding, and the model's attention reads none")
    rows = states[names[0]]
    return Start(names[0], rows.rest[0], rows.order, paddings[0])
