"""`ServerOptions`: what a user can ask of the server. The names are those of TEI's flags."""

from dataclasses import dataclass, field

from ...errors import Error

_LEAST_MEMORY = 2**30


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_id: str
    served_model_name: str | None = None
    host: str = "127.0.0.1"
    port: int = 3000
    api_key: str | None = field(default=None, repr=False)

    auto_truncate: bool | None = None  # None leaves it to the model, as in `Tokenizer`
    default_prompt: str | None = None
    default_prompt_name: str | None = None

    max_batch_tokens: int | None = None
    max_batch_requests: int | None = None  # it counts inputs
    max_client_batch_size: int = 2048  # as at OpenAI. LangChain sends 1,000 texts at once.
    max_concurrent_requests: int = 8192  # it counts inputs
    payload_limit: int = 8_000_000  # bytes
    tokenization_workers: int = 2

    def __post_init__(self) -> None:
        if self.default_prompt is not None and self.default_prompt_name is not None:
            raise Error("give --default-prompt or --default-prompt-name, not both")
        key = self.api_key
        if key is not None and not (key and key == key.strip() and key.isascii() and key.isprintable()):
            raise Error("the API key is empty, or has a character that no header can carry, such as a line break")

    @property
    def name(self) -> str:
        return self.served_model_name or self.model_id

    @property
    def most_inputs(self) -> int:
        """In one request. One with more than the server ever holds must not be told to retry."""
        return min(self.max_client_batch_size, self.max_concurrent_requests)

    @property
    def most_characters(self) -> int:
        """In one request. It is more than a body holds, since a query counts once for each of its texts."""
        return 4 * self.payload_limit

    @property
    def memory(self) -> int:
        """The bytes that all requests in flight may hold."""
        return max(_LEAST_MEMORY, 64 * self.payload_limit)
