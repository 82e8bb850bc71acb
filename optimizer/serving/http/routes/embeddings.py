"""Dense vectors, sparse ones and one for each token, in TEI's shapes and in OpenAI's."""

import base64
import functools
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

from ....errors import InvalidInput
from ....runtime.tasks.embed import Cut
from ....runtime.tasks.embed_sparse import active_weights
from ....runtime.tasks.embed_tokens import kept_vectors, mode_and_prompt_name
from ....text.tokenizing import Tokens
from ..call import NUMBER_BYTES, OBJECT_BYTES, Call, require_size
from ..model import Input
from .route import Id, Matrix, Route, Truncation, Usage, Vector, VectorOrBase64

_USUAL_WEIGHTS = 256  # of a sparse vector. The real number shows only after the run.


class Texts(Truncation):
    """`inputs` is a text, token ids, or a list of either."""

    inputs: str | list[str | Id | list[Id]]
    prompt_name: str | None = None

    def admitted(self, call: Call) -> list[Input]:
        given = self.inputs
        if isinstance(given, str) or (given and isinstance(given[0], int)):
            inputs: list = [given]
        else:
            inputs = given
        if isinstance(given, list) and len({kind is int for kind in set(map(type, given))}) > 1:
            raise InvalidInput("inputs mixes token ids with texts or lists; give each text's ids as a list")
        call.admit("inputs", inputs, is_single=inputs is not given)
        if self.prompt_name is not None and any(isinstance(one, list) for one in inputs):
            raise InvalidInput("token ids go to the model as they are, so prompt_name cannot apply; send the text")
        return inputs


class EmbedRequest(Texts):
    normalize: bool | None = True
    dimensions: int | None = None


async def embed(call: Call, request: EmbedRequest) -> list[np.ndarray]:
    cut = call.model.cut(request.normalize is not False, request.dimensions)
    return await _vectors(call, request.admitted(call), request, request.prompt_name, cut)


async def _vectors(
    call: Call, inputs: Sequence[Input], truncation: Truncation, prompt_name: str | None, cut: Cut
) -> list[np.ndarray]:
    encode = truncation.encoder(call.model, call.model.prompt(prompt_name))
    call.share.take_memory(len(inputs) * cut.dimensions * NUMBER_BYTES)
    return await call.run("embed", await call.one_row_each(inputs, encode), cut.apply)


class EmbedAllRequest(Texts):
    mode: Literal["query", "document"] | None = None


async def embed_all(call: Call, request: EmbedAllRequest) -> list[np.ndarray]:
    model = call.model
    _, named = mode_and_prompt_name(model.spec, request.mode, request.prompt_name, None)  # a mode names its prompt
    prompt_name, prompt = model.prompt_choice(named)
    mode, prompt_name = mode_and_prompt_name(model.spec, request.mode, prompt_name, prompt)
    encode = request.encoder(model, model.spec.prompt(prompt_name, prompt), mode)
    rows = await call.one_row_each(request.admitted(call), encode)
    (width,) = model.runner.row_shape(model.task("embed_tokens").output)
    call.share.take_memory(call.tokens * width * NUMBER_BYTES)
    return await call.run("embed_tokens", rows, functools.partial(kept_vectors, model.spec.mode(mode)))


class Weight(msgspec.Struct, gc=False):
    index: int
    value: float


async def embed_sparse(call: Call, request: Texts) -> list[list[Weight]]:
    most_active = call.model.task("embed_sparse").most_active

    def weights_of(row: Tokens, weights: np.ndarray) -> list[Weight]:
        return [Weight(index, value) for index, value in active_weights(most_active, row, weights).items()]

    inputs = request.admitted(call)
    call.share.take_memory(len(inputs) * _USUAL_WEIGHTS * OBJECT_BYTES)
    rows = await call.one_row_each(inputs, request.encoder(call.model, call.model.prompt(request.prompt_name)))
    return await call.run("embed_sparse", rows, weights_of)


class Sentences(msgspec.Struct):
    source_sentence: str
    sentences: list[str]


class SimilarityParameters(Truncation):
    prompt_name: str | None = None


class SimilarityRequest(msgspec.Struct):
    inputs: Sentences
    parameters: SimilarityParameters | None = None


async def similarity(call: Call, request: SimilarityRequest) -> list[float]:
    parameters, source = request.parameters or SimilarityParameters(), request.inputs.source_sentence
    call.admit("inputs.sentences", request.inputs.sentences)
    require_size("inputs.source_sentence", len(source))
    texts, cut = [source, *request.inputs.sentences], call.model.cut(normalize=True, dimensions=None)
    first, *others = await _vectors(call, texts, parameters, parameters.prompt_name, cut)
    return [float(first @ other) for other in others]


class OpenAiRequest(Truncation):
    """Any `model` is taken."""

    input: str | list[str | Id | list[Id]]
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None


class OpenAiEmbedding(msgspec.Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: VectorOrBase64


class OpenAiReply(msgspec.Struct, tag_field="object", tag="list"):
    data: list[OpenAiEmbedding]
    model: str
    usage: Usage


async def openai_embeddings(call: Call, request: OpenAiRequest) -> OpenAiReply:
    texts: list = [request.input] if isinstance(request.input, str) else request.input
    if not set(map(type, texts)) <= {str}:
        raise InvalidInput(
            "input holds token ids, which are those of OpenAI's tokenizer and not of this model's, so send text; "
            "in LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False"
        )
    cut = call.model.cut(normalize=True, dimensions=request.dimensions)
    call.admit("input", texts, is_single=isinstance(request.input, str))
    vectors = await _vectors(call, texts, request, request.prompt_name, cut)
    shown = await call.aside(_in_base64, vectors) if request.encoding_format == "base64" else vectors
    data = [OpenAiEmbedding(index, vector) for index, vector in enumerate(shown)]
    return OpenAiReply(data, call.options.name, Usage(call.tokens, call.tokens))


def _in_base64(vectors: Sequence[np.ndarray]) -> list[str]:
    return [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]


EMBED = Route(("/embed",), "A vector for each text", ("embed",), EmbedRequest, list[Vector], embed)
EMBED_ALL = Route(
    ("/embed_all",), "A vector for each token", ("embed_tokens",), EmbedAllRequest, list[Matrix], embed_all
)
EMBED_SPARSE = Route(
    ("/embed_sparse",), "The weights that are not 0", ("embed_sparse",), Texts, list[list[Weight]], embed_sparse
)
SIMILARITY = Route(
    ("/similarity",), "Each sentence's cosine with the source", ("embed",), SimilarityRequest, list[float], similarity
)
OPENAI = Route(
    ("/v1/embeddings", "/embeddings"), "OpenAI's embeddings", ("embed",), OpenAiRequest, OpenAiReply, openai_embeddings
)
