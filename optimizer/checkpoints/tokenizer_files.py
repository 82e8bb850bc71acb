"""Read a repository's tokenizer, with the length limit and the prompts that sentence-transformers would use."""

from pathlib import Path

from tokenizers import normalizers

from ..errors import Error, Unsupported
from ..text.spec import TextSpec
from ..text.tokenizing import parse_tokenizer
from ..text_files import read_text
from .configs import ModelConfig, TokenizerConfig, pipeline_config, transformer_config, transformer_of
from .repository import Repository

_NO_LIMIT = 10**9  # transformers writes 1e30 where a tokenizer has none
_USUAL_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")


def has_tokenizer(repository: Repository) -> bool:
    """Whether it has one in any form, even one that trtfuse cannot read. SentencePiece's ends in .model."""
    return any(name in _USUAL_FILES or name.endswith(".model") for name in repository.names_in())


def read_text_spec(repository: Repository, exported: Repository | None = None) -> TextSpec | None:
    """None if there is no tokenizer. An export's folder has it as `transformers` sets it up, which takes precedence."""
    transformer = transformer_of(repository)
    if exported and exported.has("tokenizer.json"):
        file, config = exported.path("tokenizer.json"), exported.read("tokenizer_config.json", TokenizerConfig)
    elif repository.has(transformer.file("tokenizer.json")):
        file = repository.path(transformer.file("tokenizer.json"))
        config = repository.read(transformer.file("tokenizer_config.json"), TokenizerConfig)
    else:
        return None
    own, pipeline = transformer_config(repository), pipeline_config(repository)
    if "message" in (own.modality_config or {}):
        raise Unsupported(f"{repository} puts its texts through a chat template, which trtfuse does not apply")
    for key in ("processing_kwargs", "query_length", "document_length"):
        if getattr(own, key):
            raise Unsupported(f"{repository} tokenizes with {key}, which trtfuse does not apply")
    content, pad_id = _tokenizer(file, config, own.do_lower_case)
    positions = _positions(repository.read(transformer.file("config.json"), ModelConfig))
    limits = (own.max_seq_length or config.model_max_length or config.max_len, positions)
    spec = TextSpec(
        tokenizer=content,
        max_length=min((int(limit) for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None),
        prompts={name: prompt or "" for name, prompt in (pipeline.prompts or {}).items()},
        default_prompt=pipeline.default_prompt_name,
        pad_id=pad_id,
        pads_on_left=config.padding_side == "left",
        truncates_on_left=config.truncation_side == "left",
    )
    spec.prompt()  # raises if the default is not among them
    return spec


def _tokenizer(file: Path, config: TokenizerConfig, lowers_case: bool) -> tuple[str, int]:
    """Its JSON, and the id of its padding."""
    content = read_text(file)
    try:
        tokenizer = parse_tokenizer(content)
    except Error as error:
        raise Error(f"{file}: {error}") from None
    if lowers_case:
        steps = [normalizers.Lowercase(), *([tokenizer.normalizer] if tokenizer.normalizer else [])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    pad = config.pad_token.get("content") if isinstance(config.pad_token, dict) else config.pad_token
    pad_id = tokenizer.token_to_id(pad) if isinstance(pad, str) else (tokenizer.padding or {}).get("pad_id")
    return tokenizer.to_str(), pad_id or 0


def _positions(config: ModelConfig) -> int | None:
    """The longest sequence that the model has positions for. A table such as RoBERTa's 514 has two reserved rows."""
    rows = config.max_position_embeddings or config.n_positions
    return rows - 2 if rows and rows % 16 == 2 else rows
