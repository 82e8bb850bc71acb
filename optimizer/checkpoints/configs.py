"""The keys that trtfuse reads in the JSON files of `transformers` and of sentence-transformers."""

from typing import Any

import msgspec

from .repository import Repository


class ModelConfig(msgspec.Struct):
    """config.json"""

    architectures: list[str] | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    auto_map: dict[str, Any] | None = None  # classes in the repository's own code
    quantization_config: Any = None
    transformers_weights: str | None = None


class TokenizerConfig(msgspec.Struct):
    """tokenizer_config.json"""

    model_max_length: int | float | None = None  # 1e30 stands for none
    max_len: int | float | None = None
    pad_token: str | dict[str, Any] | None = None
    padding_side: str = "right"
    truncation_side: str = "right"


class Module(msgspec.Struct):
    """An entry of modules.json"""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Its class. Those of sentence-transformers go without their package, which differs between releases."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type

    def file(self, name: str) -> str:
        return f"{self.path.strip('/')}/{name}" if self.path else name


class TransformerConfig(msgspec.Struct):
    """sentence_bert_config.json"""

    max_seq_length: int | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, Any] | None = None
    processing_kwargs: dict[str, Any] | None = None
    query_length: int | None = None
    document_length: int | None = None
    config_args: dict[str, Any] | None = None
    config_kwargs: dict[str, Any] | None = None


class PipelineConfig(msgspec.Struct):
    """config_sentence_transformers.json"""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


def modules_of(repository: Repository) -> list[Module]:
    return repository.read("modules.json", list[Module]) if repository.has("modules.json") else []


def transformer_of(repository: Repository) -> Module:
    """Where the checkpoint and its tokenizer are. Early sentence-transformers kept them in a subfolder."""
    modules = modules_of(repository)
    return modules[0] if modules and modules[0].kind == "Transformer" else Module("Transformer")


def transformer_config(repository: Repository) -> TransformerConfig:
    names = repository.names_in(transformer_of(repository).path) if repository.has("modules.json") else []
    files = (name for name in names if name.rpartition("/")[2].startswith("sentence_") and name.endswith("config.json"))
    return repository.read(next(files, "sentence_bert_config.json"), TransformerConfig)


def pipeline_config(repository: Repository) -> PipelineConfig:
    return repository.read("config_sentence_transformers.json", PipelineConfig)


def is_embedder(repository: Repository) -> bool:
    """Whether sentence-transformers would run its encoder alone, whatever head its config names."""
    is_plain = transformer_config(repository).transformer_task == "feature-extraction"
    return is_plain and any(module.kind == "Pooling" for module in modules_of(repository))
