"""The options of `trtfuse serve`. Those that TEI has too take its names, and its environment variables."""

from typing import Annotated, Any, Literal

import typer
import typer.core

from .. import options


def _option(variable: str, *names: str, help: str, metavar: str | None = None, **limits: Any) -> Any:
    """The flag is named as the variable is, and may have further names."""
    flag = f"--{variable.lower().replace('_', '-')}"
    return typer.Option(flag, *names, envvar=variable, help=help, metavar=metavar, show_default=False, **limits)


def _count(variable: str, help: str, most: int | None = None) -> Any:
    return _option(variable, help=help, metavar="N", min=1, max=most)


Model = Annotated[
    str | None, typer.Argument(help="A fused ONNX file, an engine, or anything that build takes.", show_default=False)
]
ModelId = Annotated[str | None, _option("MODEL_ID", help="Another way to give MODEL.", metavar="MODEL")]
Host = Annotated[
    str | None,
    typer.Option(
        "--host",
        "--hostname",
        help="Where to listen. Default: the variable HOSTNAME if that is an address, else 127.0.0.1.",
        metavar="ADDRESS",
    ),
]
Port = Annotated[
    int | None, _option("PORT", "-p", help="Default: 3000. With 0, a free one.", metavar="N", min=0, max=65535)
]
ApiKey = Annotated[
    str | None, _option("API_KEY", help="Require this bearer token on every route but /health.", metavar="KEY")
]
Name = Annotated[str | None, _option("SERVED_MODEL_NAME", help="Its name in replies. Default: MODEL.", metavar="NAME")]
AutoTruncate = Annotated[
    bool | None,
    typer.Option(
        "--auto-truncate/--no-auto-truncate",
        envvar="AUTO_TRUNCATE",
        help="Whether a long text is cut or refused, unless its request says. Default: cut at the model's own limit.",
        show_default=False,
    ),
]
DefaultPrompt = Annotated[
    str | None, _option("DEFAULT_PROMPT", help="Goes in front of texts whose request names none.", metavar="TEXT")
]
DefaultPromptName = Annotated[
    str | None, _option("DEFAULT_PROMPT_NAME", help="The same, as one of the checkpoint's prompts.", metavar="NAME")
]
BatchTokens = Annotated[int | None, _count("MAX_BATCH_TOKENS", "Lower the tokens in a batch.")]
BatchRequests = Annotated[int | None, _count("MAX_BATCH_REQUESTS", "Inputs in a batch. Default: any number.")]
ClientBatchSize = Annotated[int | None, _count("MAX_CLIENT_BATCH_SIZE", "Inputs in a request. Default: 2048.")]
ConcurrentRequests = Annotated[int | None, _count("MAX_CONCURRENT_REQUESTS", "Inputs in flight. Default: 8192.")]
PayloadLimit = Annotated[int | None, _count("PAYLOAD_LIMIT", "Bytes in a body. Default: 8000000.")]
Workers = Annotated[int | None, _count("TOKENIZATION_WORKERS", "Threads for small requests. Default: 2.", 1024)]
CacheTokens = Annotated[
    int | None, typer.Option(min=1, help="Tokens in a generating model's caches. Default: 2 GiB of them.", metavar="N")
]

Revision = Annotated[str | None, _option("REVISION", help="A branch, tag or commit.", metavar="NAME")]
Pooling = Annotated[
    Literal[options.AskedPooling, "last-token"] | None,
    _option("POOLING", help="The head that gives the only output. Default: the checkpoint's own."),
]
Dtype = Annotated[
    Literal["float32", "float16", "bfloat16"] | None, _option("DTYPE", help="Another way to give --precision.")
]
Task = Annotated[
    options.AskedTask | None,
    typer.Option(help="Take a whole encoder-decoder. Default: if its checkpoint generates.", show_default=False),
]
Varlen = Annotated[
    options.AskedVarlen | None, typer.Option(help="How to remove padding. Default: auto.", show_default=False)
]


class ServeCommand(typer.core.TyperCommand):
    """Takes TEI's `--auto-truncate false` as well. Typer has no flag whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = {"true": "--auto-truncate", "false": "--no-auto-truncate"}
        plain: list[str] = []
        for argument in args:
            flag, _, value = argument.partition("=")
            if plain[-1:] == ["--auto-truncate"] and argument in flags:
                plain[-1] = flags[argument]
            else:
                plain.append(flags[value] if flag == "--auto-truncate" and value in flags else argument)
        return super().parse_args(ctx, plain)
