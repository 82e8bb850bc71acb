"""Apply the settings that sentence-transformers keeps around a tokenizer, where that library cannot load the model."""

from dataclasses import replace

from tokenizers import normalizers

from ..errors import Unsupported
from ..text.activation import BY_LABELS
from ..text.spec import TextSpec
from ..text.tokenizing import parse_tokenizer
from .configs import ModelConfig, PipelineConfig, TransformerConfig, model_config, pipeline_config, transformer_config
from .layout import chat_template_of, purpose_of
from .repository import Repository

_NO_LIMIT = 10**9  # transformers writes 1e30 where a tokenizer has none


def with_pipeline_settings(spec: TextSpec, repository: Repository) -> TextSpec:
    """`spec` is the tokenizer as `transformers` sets it up."""
    purpose, config = purpose_of(repository), model_config(repository)
    # For a plain classifier the library reads none of its own files, and uses any chat template.
    is_plain_classifier = purpose == "reranker" and not repository.has("modules.json")
    own = TransformerConfig() if is_plain_classifier else transformer_config(repository)
    pipeline = PipelineConfig() if is_plain_classifier else pipeline_config(repository)
    if "message" in (own.modality_config or {}) or (is_plain_classifier and chat_template_of(repository)):
        raise Unsupported(f"{repository} has a chat template, which takes its PyTorch weights and the export extra")
    if own.processing_kwargs:
        raise Unsupported(f"{repository} has processing_kwargs, which take its PyTorch weights and the export extra")
    prompts = {name: prompt or "" for name, prompt in (pipeline.prompts or {}).items()}
    if purpose == "embedder":  # the library takes these two names for any
        prompts |= {name: "" for name in ("query", "document") if name not in prompts}
    asked = stated_limit(own.for_tokenizer.get("model_max_length") or own.max_seq_length)
    is_rotary = bool(config.rope_theta or config.rope_parameters)  # it has no table to run out of
    spec = replace(
        spec,
        tokenizer=_in_lower_case(spec.tokenizer) if own.do_lower_case else spec.tokenizer,
        max_length=asked if asked and is_rotary else _within_positions(asked or spec.max_length, config),
        prompts=prompts,
        default_prompt=pipeline.default_prompt_name,
        activation=None if purpose == "embedder" else _activation(pipeline, config),
    )
    spec.prompt()  # raises if the default is not among them
    return spec


def stated_limit(length: float | None) -> int | None:
    return int(length) if isinstance(length, int | float) and 1 <= length < _NO_LIMIT else None


def _within_positions(limit: int | None, config: ModelConfig) -> int | None:
    """No more than the model has positions for. A table such as RoBERTa's 514 starts after the row of its pad id."""
    rows = config.max_position_embeddings or config.n_positions
    positions = rows - 2 if rows and rows % 16 == 2 and config.pad_token_id != 0 else rows
    return min(filter(None, (limit, stated_limit(positions))), default=None)


def _in_lower_case(content: str) -> str:
    tokenizer = parse_tokenizer(content)
    steps = [normalizers.Lowercase(), *([tokenizer.normalizer] if tokenizer.normalizer else [])]
    tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer.to_str()


def _activation(pipeline: PipelineConfig, config: ModelConfig) -> str:
    """The library takes the first of three places that names a class of PyTorch's."""
    in_config = (config.sentence_transformers or {}).get("activation_fn") or config.sbert_ce_default_activation_function
    for path in (pipeline.activation_fn, in_config):
        if isinstance(path, str) and path.startswith("torch."):
            return path.rpartition(".")[2]
    return BY_LABELS
