"""Fit a source's tokenizer to its inputs."""

from dataclasses import replace

from trtfuse.passes.analysis.probe_setup import DEFAULT_LONGEST
from trtfuse.passes.ir.signature import SEQ, Signature

from ..errors import Error, Unsupported
from ..formats.metadata import Metadata
from ..formats.report import TakesText
from ..formats.text_inputs import longest_text, with_inputs
from ..onnx_model.light_model import LightModel
from ..text.spec import TextSpec
from ..text.tokenizing import length_limit, parse_tokenizer
from .infer_interface import input_tensors


def fit_text(
    model: LightModel, earlier: Metadata | None, signature: Signature, asked_for: int
) -> tuple[TextSpec | None, list[str]]:
    """The tokenizer, or else a note on why it does not suit. A stray tokenizer.json is no reason to fail.

    `asked_for` is the longest length of the profiles, or 0.
    """
    if earlier:
        return earlier.text and _within(earlier.text, asked_for), []
    if model.text is None:
        return None, []
    try:
        text = with_inputs(model.text, input_tensors(signature), signature.paddings)
        rows = next(signature.input(name).limit for name, role in text.inputs.items() if role == "ids")
        tokenizer = parse_tokenizer(text.tokenizer)
        # Tokens that were added later often lie past the table, and fail only where a text has them.
        if (size := tokenizer.get_vocab_size(with_added_tokens=False)) > rows > 0:
            raise Unsupported(f"the tokenizer has {size} tokens and the model only {rows}")
        # Tables are rounded up, but not to twice the size.
        if rows > 2 * (size := tokenizer.get_vocab_size()) + 256:
            raise Unsupported(f"the model has {rows} tokens and the tokenizer only {size}")
    except Error as error:
        return None, [f"the result takes no text, since {error}"]
    return _within(text, asked_for), []


def _within(text: TextSpec, asked_for: int) -> TextSpec:
    """A graph has no profiles, so its tokenizer must know where they end."""
    if not asked_for:
        return text
    return replace(text, longest_asked=None if text.max_length and text.max_length <= asked_for else asked_for)


def cut_at(length: int, text: TextSpec | None, signature: Signature, asked_for: int, takes_pairs: bool) -> TextSpec:
    """Apply the user's `max_length`. `asked_for` is as in `fit_text`."""
    if text is None:
        advice = "give its Hugging Face id, or a folder with a tokenizer.json that suits it"
        raise Error(f"max-length is where texts are truncated, and this model takes no text; {advice}")
    if length <= (special := parse_tokenizer(text.tokenizer).num_special_tokens_to_add(takes_pairs)):
        raise Error(f"max-length {length} leaves no room for text, since the tokenizer adds {special} special tokens")
    longest = longest_text(input_tensors(signature), signature.longest) or length
    # The graph is probed up to the profiles' length, so one that ends short of that is the model's own limit.
    if longest < length and (longest < max(asked_for, DEFAULT_LONGEST) or SEQ not in signature.axes):
        raise Error(f"max-length is {length}, but the model takes at most {longest} positions; lower it")
    if length > (most := asked_for or longest):
        raise Error(f"max-length is {length}, but seq goes up to {most} only; lower it, or raise --seq")
    return replace(text, max_length=length, longest_asked=None, refuses_longer=False)


def describe_text(text: TextSpec, signature: Signature, asked_for: int) -> TakesText:
    """`asked_for` is as in `fit_text`."""
    longest = longest_text(input_tensors(signature), asked_for or signature.longest)
    prompts = [name for name, prompt in text.prompts.items() if prompt]
    return TakesText(length_limit(text, longest), text.max_length, prompts, text.default_prompt, text.refuses_longer)
