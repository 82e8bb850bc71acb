"""New text, in the shape of Text Generation Inference (TGI). The settings are those of `Session.generate`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ....errors import InvalidInput
from ....formats.search_settings import SearchSettings
from ....runtime.tasks.generate import take_truncation
from ....text.tokenizing import Tokenizer, Tokens
from ..call import Call
from ..model import ServedModel
from .route import Route

# TGI's clients send these even where they ask for nothing, as null, false or an empty list.
_OF_TGI = {
    *("adapter_id", "best_of", "decoder_input_details", "details", "frequency_penalty", "grammar"),
    *("return_full_text", "stop", "stop_sequences", "top_n_tokens", "truncate", "typical_p", "watermark"),
}


class GenerateRequest(msgspec.Struct):
    """`parameters` has `truncation`, and the settings of `generate` in transformers, such as `num_beams`."""

    inputs: str | list[str]
    parameters: dict[str, Any] | None = None
    stream: bool | None = False


class Generated(msgspec.Struct, omit_defaults=True):
    """With `num_return_sequences` above 1, `generated_texts` has them all."""

    generated_text: str
    generated_texts: list[str] | None = None


async def generate(call: Call, request: GenerateRequest) -> Generated | list[Generated]:
    if request.stream:
        raise InvalidInput("this server gives each answer whole, so stream must be false")
    texts = [request.inputs] if isinstance(request.inputs, str) else request.inputs
    call.admit("inputs", texts, is_single=isinstance(request.inputs, str))
    tokenizer, settings = await call.in_thread(_read_parameters, call.model, request.parameters or {})
    rows = await call.one_row_each(texts, functools.partial(_encode, tokenizer, call.model.flag_prompt))
    replies = []
    for own in await call.generate(rows, settings):
        found = [one["text"] for one in own]
        replies.append(Generated(found[0], found if len(found) > 1 else None))
    return replies[0] if isinstance(request.inputs, str) else replies


class PipelineResult(Generated, kw_only=True):
    """One text under the name that each of Hugging Face's pipelines reads, since their requests look alike."""

    translation_text: str
    summary_text: str


async def generate_as_pipeline(call: Call, request: GenerateRequest) -> list[PipelineResult]:
    found = await generate(call, request)
    results = []
    for one in found if isinstance(found, list) else [found]:
        text = one.generated_text
        results.append(PipelineResult(text, one.generated_texts, translation_text=text, summary_text=text))
    return results


def _encode(tokenizer: Tokenizer, prompt: str, texts: Sequence[str]) -> list[list[Tokens]]:
    rows = tokenizer.encode(texts, prompt, advice='shorten it, or send "truncation": true in parameters')
    return [[row] if row.ids else [] for row in rows]


def _read_parameters(model: ServedModel, parameters: Mapping[str, Any]) -> tuple[Tokenizer, SearchSettings]:
    if asked := [name for name in parameters if name in _OF_TGI and parameters[name]]:
        raise InvalidInput(f"the parameter {asked[0]} is Text Generation Inference's own; leave it out")
    given = {name: value for name, value in parameters.items() if name not in _OF_TGI}
    if isinstance(given.get("generate_parameters"), dict):  # where the translation pipeline has its settings
        given |= given.pop("generate_parameters")
    assert model.generator is not None
    tokenizer = model.source_tokenizer(take_truncation(given))
    return tokenizer, model.generator.settings(given, tokenizer)


GENERATE = Route(("/generate",), "New text", ("generate",), GenerateRequest, Generated | list[Generated], generate)
GENERATE_AS_PIPELINE = Route(
    ("/",), "New text", ("generate",), GenerateRequest, list[PipelineResult], generate_as_pipeline
)
