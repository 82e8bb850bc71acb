"""What the task "generate" needs of a source: a whole encoder-decoder for text, and its settings."""

from typing import Any

import msgspec
from onnx import TensorProto

from trtfuse.passes.ir.steps import ATTENTION_MASK, DECODER_IDS, INPUT_IDS, LOGITS

from ..errors import Unsupported
from ..onnx_model.light_model import LightModel
from .configs import model_config, transformer_of
from .layout import TENSOR_KEYS, weight_files
from .repository import Repository

GENERATION_CONFIG = "generation_config.json"
INPUTS = (INPUT_IDS, ATTENTION_MASK, DECODER_IDS)

_OTHER_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
_MODELS_WITH_HEADS = ("MTModel", "LMHeadModel", "EncoderDecoderModel")
_DECODER_KEYS = ("decoder_layers", "num_decoder_layers", "decoder_start_token_id")
_SOUND_AND_IMAGE_KEYS = (*TENSOR_KEYS, "audio_config", "vision_config")
_WITHOUT_THE_TASK = "leave out --task generate"


class _Config(msgspec.Struct):
    """config.json"""

    architectures: list[str] | None = None
    model_type: str = "model"
    is_encoder_decoder: bool | None = None  # absent where it is the default of the model's class
    encoder: dict[str, Any] | None = None


def require_encoder_decoder(repository: Repository) -> None:
    """From config.json alone, so that no weights download for a model that would be refused."""
    config, stored = repository.read("config.json", _Config), repository.read("config.json", dict[str, Any])
    name = config.architectures[0] if config.architectures else config.model_type
    needs = "--task generate takes an encoder-decoder for text, such as T5, BART or Marian"
    if any(part.get(key) for part in (stored, config.encoder or {}) for key in _SOUND_AND_IMAGE_KEYS):
        raise Unsupported(f"{repository} is a {name}, which reads sound or images; {needs}")
    has_both = config.is_encoder_decoder
    if has_both is None:
        has_both = any(stored.get(key) is not None for key in _DECODER_KEYS)
    if name.endswith("ForCausalLM") or (name.endswith("LMHeadModel") and not has_both):
        raise Unsupported(f"{repository} is a {name}, a decoder-only model; {needs}")
    if name.endswith("EncoderModel") or not has_both:
        raise Unsupported(f"{repository} is a {name}, which is no encoder-decoder; {needs}, so {_WITHOUT_THE_TASK}")
    # A model that was saved without a head still has one if that is its table of embeddings, as BART's is.
    is_untied = False in (stored.get("tie_word_embeddings"), stored.get("scale_decoder_outputs"))
    if is_untied and name.endswith("Model") and not name.endswith(_MODELS_WITH_HEADS):
        raise Unsupported(f"{repository} is a {name}, which was saved without its head for tokens; {_WITHOUT_THE_TASK}")
    if name.endswith(_OTHER_HEADS):
        raise Unsupported(f"{repository} is a {name}, whose head was not trained to give tokens; {_WITHOUT_THE_TASK}")


def is_published_to_generate(repository: Repository) -> bool:
    """Whether it is a checkpoint of a whole encoder-decoder for text, saved with its head for tokens."""
    if repository.has("modules.json") or not weight_files(repository, transformer_of(repository)):
        return False
    if not model_config(repository).architecture.endswith(("ForConditionalGeneration", *_MODELS_WITH_HEADS)):
        return False
    try:
        require_encoder_decoder(repository)
    except Unsupported:
        return False
    return True


def stored_generation_config(repository: Repository) -> dict[str, Any]:
    return without_provenance(repository.read(GENERATION_CONFIG, dict[str, Any]))


def without_provenance(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != "transformers_version" and not key.startswith("_")}


def require_whole_graph(model: LightModel, where: object) -> None:
    """An ONNX file must be what trtfuse itself would have exported."""
    inputs = {info.name: info.type.tensor_type for info in model.inputs}
    outputs = [info.name for info in model.proto.graph.output]
    advice = "export the whole model as one graph without a cache, or give its checkpoint"
    if set(inputs) != set(INPUTS) or outputs != [LOGITS]:
        has = f"{where} goes from {_listed(list(inputs))} to {_listed(outputs)}"
        raise Unsupported(f"{has}, and --task generate needs one from {', '.join(INPUTS)} to logits; {advice}")
    for name, tensor in inputs.items():
        dims = tensor.shape.dim
        if tensor.elem_type != TensorProto.INT64 or len(dims) != 2 or any(dim.dim_value > 0 for dim in dims):
            raise Unsupported(f"input {name} of {where} must be int64, with two dynamic axes; {advice}")
    source, target = (inputs[name].shape.dim[1].dim_param for name in (INPUT_IDS, DECODER_IDS))
    if source and source == target:
        cause = f"input_ids and decoder_input_ids of {where} share the axis {source!r}"
        raise Unsupported(f"{cause}; export it with another name for the length of decoder_input_ids")


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
