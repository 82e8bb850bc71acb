"""From texts to tokens and back, without the model."""

import msgspec

from ....errors import InvalidInput
from ....text.listing import ListedToken
from ..call import OBJECT_BYTES, Call
from .route import Id, Route


class TokenizeRequest(msgspec.Struct):
    inputs: str | list[str]
    add_special_tokens: bool = True
    prompt_name: str | None = None


async def tokenize(call: Call, request: TokenizeRequest) -> list[list[ListedToken]]:
    texts = [request.inputs] if isinstance(request.inputs, str) else request.inputs
    prompt = call.model.prompt(request.prompt_name)
    call.admit("inputs", texts, is_single=isinstance(request.inputs, str))
    call.share.take_memory(sum(len(prompt) + len(text) for text in texts) * OBJECT_BYTES)  # a token for each character
    return await call.map(lambda group: call.model.lister.tokens(group, prompt, request.add_special_tokens), texts)


class DecodeRequest(msgspec.Struct):
    ids: list[Id | list[Id]]
    skip_special_tokens: bool = True


async def decode(call: Call, request: DecodeRequest) -> list[str]:
    kinds = set(map(type, request.ids))
    if len(kinds) > 1:
        raise InvalidInput("ids mixes numbers with lists; give one list of ids, or a list of such lists")
    rows: list = [request.ids] if int in kinds else request.ids
    call.admit("ids", rows, is_single=int in kinds)
    call.share.take_memory(sum(map(len, rows)) * OBJECT_BYTES)
    return await call.map(lambda group: call.model.detokenizer.decode(group, request.skip_special_tokens), rows)


TOKENIZE = Route(("/tokenize",), "The tokens of each text", (), TokenizeRequest, list[list[ListedToken]], tokenize)
DECODE = Route(("/decode",), "The text of each list of ids", (), DecodeRequest, list[str], decode)
