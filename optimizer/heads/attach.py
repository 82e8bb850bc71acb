"""Choose a source's head."""

import contextlib
from dataclasses import replace

import numpy as np

from ..errors import Error, Unsupported
from ..formats.tasks import EMBEDDING, LOGITS, STATES, Task
from ..onnx_model.light_model import LightModel
from ..sources.bundle import PUBLISHED, Bundle
from ..sources.configs import modules_of
from ..sources.layout import purpose_of
from ..sources.pooling_modules import Head, Normalize, read_head
from ..text.answers import Answers
from .labels import with_labels
from .outputs import Analyse, Start, token_rows
from .pooling import with_head
from .splade import Splade, with_its_splade, with_splade
from .token_vectors import with_multi_vector, with_token_vectors


def attach(bundle: Bundle, pooling: str | None, normalize: bool, analyse: Analyse) -> Bundle:
    """`pooling` is as the user gave it, or `PUBLISHED`."""
    if bundle.earlier:
        _require_head_already(bundle, pooling, normalize)
        return bundle
    if pooling == PUBLISHED:
        assert bundle.modules is not None
        # A classifier lists no module after itself, and keeps its own head. ColBERT's own library lists none at all.
        if len(modules_of(bundle.modules)) > 1 or purpose_of(bundle.modules) in ("multi-vector", "by token"):
            return _as_published(bundle, normalize, analyse)
    elif pooling not in (None, "none"):
        return _with_head(bundle, str(pooling), normalize, analyse)
    if normalize:
        raise _nothing_to_normalize()
    return with_labels(bundle if pooling == "none" else _with_advice(bundle))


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
    if bundle.text and bundle.config.architecture.endswith("ForMaskedLM") and LOGITS in outputs:
        advice = "--pooling mean, tokens or splade gives embeddings instead"
        return _with_note(bundle, f"the output has each token's logits for the vocabulary; {advice}")
    if bundle.modules is None or EMBEDDING in outputs or outputs.isdisjoint(STATES):
        return bundle
    with contextlib.suppress(Error):  # files that are not needed cannot fail the run
        if mode := {"embedder": "auto", "plain": "mean, cls, last or max"}.get(purpose_of(bundle.modules)):
            advice = f"--pooling {mode} gives an embedding of each text"
            return _with_note(bundle, f"the output has a row for each token; {advice}")
    return bundle


def _with_note(bundle: Bundle, note: str) -> Bundle:
    return replace(bundle, notes=(*bundle.notes, note))


def _as_published(bundle: Bundle, normalize: bool, analyse: Analyse) -> Bundle:
    try:
        return _with_head(bundle, "auto", normalize, analyse)
    except Unsupported as error:
        raise Unsupported(f"{error}; --pooling none gives the outputs from before the modules") from None


def _with_head(bundle: Bundle, pooling: str, normalize: bool, analyse: Analyse) -> Bundle:
    modules = bundle.modules
    purpose = purpose_of(modules) if modules and pooling == "auto" else None
    if purpose == "by token" and modules and len(modules_of(modules)) <= 1:
        raise Unsupported(f"{modules} has a head for each token that sentence-transformers does not read")
    if pooling not in ("splade", "tokens") and purpose not in ("sparse", "multi-vector"):
        return _with_pooling(bundle, pooling, normalize, analyse)
    if bundle.text_fault:
        raise Unsupported(bundle.text_fault)
    if normalize:
        raise Error("normalize applies to pooled vectors, and this model gives sparse ones or one for each token")
    if modules and purpose:
        bundle = (with_its_splade if purpose == "sparse" else with_multi_vector)(bundle, modules, analyse)
    elif pooling == "splade":
        bundle = with_splade(_without_answers(bundle), Splade(), analyse)
    else:
        bundle = with_token_vectors(_without_answers(bundle), analyse)
    return replace(bundle, pooling=pooling, is_for_text=True)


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
    elif head.output == LOGITS:
        bundle = with_labels(bundle)
    if head.modes and head.output == EMBEDDING:
        bundle = replace(bundle, tasks=bundle.tasks | {"embed": Task(EMBEDDING, pooling="+".join(head.modes))})
    return replace(bundle, pooling=pooling, normalize=normalize, is_for_text=True)


def _without_answers(bundle: Bundle) -> Bundle:
    """With a head of the user's own, the library's answers are no longer those of the graph."""
    return replace(bundle, answers=replace(bundle.answers, outputs=[])) if bundle.answers else bundle


def _without_modules(bundle: Bundle, pooling: str) -> Bundle:
    bundle = _without_answers(bundle)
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
        return token_rows(source, (LOGITS,) if head.reads_logits else STATES, analyse)
    for info in source.proto.graph.output:
        dims = info.type.tensor_type.shape.dim
        if info.name == LOGITS and len(dims) == 2 and dims[1].dim_value > 0:
            return Start(LOGITS, dims[1].dim_value)
    raise Unsupported(f"the modules in modules.json take the output {LOGITS} of each text, and the model has none")
