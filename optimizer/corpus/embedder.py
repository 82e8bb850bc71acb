"""Refuse a source that cannot embed, as early as it shows."""

from dataclasses import replace

from ..errors import InvalidInput, Unsupported
from ..formats.tasks import EMBEDDING
from ..onnx_model.light_model import LightModel
from ..onnx_model.read import read_model
from ..sources.bundle import Bundle
from ..sources.layout import purpose_of, require_tokenizer
from ..sources.repository import Repository
from ..sources.resolve import Location
from ..text.tokenizing import as_text

_OWN_POOLINGS = ("mean", "cls", "last", "max")


def require_embedder(location: Location, pooling: str | None) -> None:
    """What a source's files show before it is exported."""
    repository = location.repository
    assert repository is not None
    name = location.file or repository
    require_tokenizer(repository, name)
    if pooling in _OWN_POOLINGS or (location.file and pooling == "auto"):
        return
    if pooling not in (None, "auto", "none"):
        raise Unsupported(f"--pooling {pooling} gives no dense vector for each text; give auto, mean, cls, last or max")
    purpose = purpose_of(repository)
    if location.file is None and purpose not in ("embedder", "plain"):
        kind = "scores or classifies texts" if purpose == "reranker" else "has a head that works on each token"
        raise Unsupported(f"{name} {kind}, so it gives no dense vector for each text; give an embedding model")
    if location.file is None and purpose == "embedder" and pooling != "none":
        return
    graph = read_model(location.file) if location.file else _shipped_graph(repository)
    if graph is None or all(info.name != EMBEDDING for info in graph.proto.graph.output):
        modes = "auto" if purpose == "embedder" else "mean, cls, last or max"
        raise Unsupported(f"{name} has no output {EMBEDDING}; to embed with it, give --pooling {modes}")


def _shipped_graph(repository: Repository) -> LightModel | None:
    shipped = repository.onnx_file()
    return read_model(repository.onnx_path(shipped)) if shipped else None


def require_options_fit(bundle: Bundle, prompt_name: str | None, prompt: str | None, dimensions: int | None) -> None:
    """What a source shows once it is read, before it is optimized. `Session.embed` has the last word."""
    if bundle.text is None:
        raise Unsupported(f"the model takes no text, since {bundle.text_fault or 'it has no tokenizer'}")
    outputs = {info.name: info.type.tensor_type.shape.dim for info in bundle.model.proto.graph.output}
    if EMBEDDING not in outputs:
        raise Unsupported(f"embed needs the output {EMBEDDING}, and the model has {', '.join(outputs)}")
    text = replace(bundle.text, pools_prompt=True)  # it has no input for the pooling's mask yet
    as_text(text.prompt(prompt_name, prompt), "prompt")
    width = outputs[EMBEDDING][-1].dim_value if outputs[EMBEDDING] else 0
    if dimensions and width and dimensions > width:
        raise InvalidInput(f"dimensions is {dimensions}, and the model's vectors have only {width}")
