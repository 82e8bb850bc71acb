"""What a checkpoint was published to do, and which of its files that takes."""

import re
from typing import Any, Literal

import msgspec

from ..errors import Unsupported
from ..options import Settings
from ..text_files import read_text
from .child.job import TensorInput
from .configs import Module, all_modules, model_config, pipeline_config, transformer_of, transformers_of
from .repository import Repository

# An embedder is a `SentenceTransformer`, and a reranker a `CrossEncoder`, as any sequence classifier can be.
# "sparse" is a `SparseEncoder`, and "multi-vector" a `MultiVectorEncoder`. "by token" has another head for each token.
Purpose = Literal["embedder", "reranker", "sparse", "multi-vector", "by token", "plain"]

# In config.json, these show a model whose input is sound or an image.
TENSOR_KEYS = ("num_mel_bins", "input_feat_per_channel", "conv_dim", "image_size")

_HEADS = ("SequenceClassification", "TokenClassification", "QuestionAnswering", "MaskedLM")
_TOKENIZERS = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
_SETTINGS = (".json", ".txt", ".model", ".spm", ".codes", ".tokenizer", ".jinja", ".metadata")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in the order in which the libraries look for them


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def purpose_of(repository: Repository) -> Purpose:
    kinds = [module.kind for module in all_modules(repository)]
    library_class = pipeline_config(repository).model_type if kinds else None
    architecture = model_config(repository).architecture
    if library_class == "CrossEncoder":
        return "reranker"
    if "Pooling" in kinds and library_class == "SentenceTransformer":
        return "embedder"
    if architecture.endswith("ForSequenceClassification"):
        return "reranker"
    if library_class == "SparseEncoder" or "SpladePooling" in kinds:
        return "sparse"
    # ColBERT's own library lists no modules. It names a class of its own in the config, and leaves a file of settings.
    is_projected = kinds == ["Transformer", "Dense"]  # as PyLate saved it before it named its class
    if library_class in ("MultiVectorEncoder", "ColBERT") or architecture == "HF_ColBERT" or is_projected:
        return "multi-vector"
    if len(kinds) > 1 or repository.has("artifact.metadata") or "colbert" in architecture.lower():
        return "by token"
    return "reranker" if architecture.endswith("ForCausalLM") and _frames_pairs(repository) else "plain"


def head_of(repository: Repository) -> str:
    """What follows "AutoModelFor" in the class that loads it. A language model has none here."""
    architecture = model_config(repository).architecture
    return next((head for head in _HEADS if architecture.endswith(f"For{head}")), "")


def require_no_text_options(repository: Repository, takes: TensorInput, settings: Settings) -> None:
    """For a model of images or sound, whose rows have one size and no padding."""
    given = {
        f"pooling {settings.pooling}": settings.pooling not in (None, "none"),
        f"varlen {settings.varlen}": settings.varlen in ("inside", "packed"),
        "normalize": settings.normalize,
        "max-length": settings.max_length,
        "seq": settings.seq,
        "tokens": settings.tokens,
    }
    cause = f"{repository} takes {takes.name} of {'x'.join(map(str, takes.shape))}"
    for option, is_given in given.items():
        if is_given:
            raise Unsupported(f"{cause}, and {option} applies only to a model of text; leave it out")
    if len(all_modules(repository)) > 1 and settings.pooling != "none":
        advice = "--pooling none gives the outputs from before them"
        raise Unsupported(f"{cause}, and its modules are applied only to a model of text; {advice}")


def reads_sound_or_images(repository: Repository) -> bool:
    """As far as its config shows. A model of speech has a tokenizer too, for what it writes."""
    config = repository.read(transformer_of(repository).file("config.json"), dict[str, Any])
    parts = [part for part in (config, config.get("encoder")) if isinstance(part, dict)]
    return any(part.get(key) for part in parts for key in TENSOR_KEYS)


def has_tokenizer(repository: Repository) -> bool:
    """Whether it has one in any form, even one that trtfuse cannot read. SentencePiece's ends in .model."""
    names = [name.rpartition("/")[2] for name in repository.names_in(transformer_of(repository).path)]
    return any(name in _TOKENIZERS or name.endswith(".model") for name in names)


def require_tokenizer(repository: Repository, name: object) -> None:
    """For a command that takes only text. `name` is what the user gave: the repository, or a file in it."""
    if not has_tokenizer(repository):
        raise Unsupported(f"{name} has no tokenizer; give its Hugging Face id, or put its tokenizer.json beside it")


def chat_template_of(repository: Repository) -> str:
    file = transformer_of(repository).file
    if repository.has(file("chat_template.jinja")):
        return read_text(repository.path(file("chat_template.jinja")))
    return str(repository.read(file("tokenizer_config.json"), dict[str, Any]).get("chat_template") or "")


def _frames_pairs(repository: Repository) -> bool:
    """Whether a language model's chat template names the two roles of a pair, which only a reranker's does."""
    template = chat_template_of(repository)
    return all(re.search(f"""(["']){role}\\1""", template) for role in ("query", "document"))


def own_code(repository: Repository, config: str) -> str | None:
    """A class of the repository's own that replaces one of `transformers`, as `config` names it in its auto_map."""
    for transformer in transformers_of(repository):
        if classes := repository.read(transformer.file(config), dict[str, Any]).get("auto_map"):
            named = list(classes.values())[-1] if isinstance(classes, dict) else classes
            return str(next(filter(None, named), named) if isinstance(named, list) else named)
    return None


def weight_files(repository: Repository, module: Module) -> list[str]:
    """Those that the libraries would load. There are none if it ships only ONNX."""
    named = model_config(repository, module).transformers_weights
    for name in [named.removesuffix(".index.json")] if named else _WEIGHTS:
        if repository.has(module.file(name)):
            return [module.file(name)]
        if repository.has(index := module.file(f"{name}.index.json")):
            shards = sorted({module.file(shard) for shard in repository.read(index, _Index).weight_map.values()})
            if lacking := [shard for shard in shards if not repository.has(shard)]:
                raise Unsupported(f"{repository} lacks {lacking[0]}, which {index} lists")
            return shards
    return []


def files_to_load(repository: Repository, with_weights: bool) -> list[str]:
    """All that the libraries read. Without `with_weights`, those of the modules after the encoder are still there."""
    encoders, names = transformers_of(repository), []
    for module in (Module(""), *all_modules(repository)):
        names += [name for name in repository.names_in(module.path) if name.endswith(_SETTINGS)]
    for module in [*encoders, *all_modules(repository)]:
        if with_weights or module.file("") not in [encoder.file("") for encoder in encoders]:
            names += weight_files(repository, module)
    return sorted(name for name in set(names) if repository.has(name))
