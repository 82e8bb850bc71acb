"""The steps of `trtfuse serve`. The quick checks come first, so that a mistake costs no time."""

import contextlib
import ipaddress
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from trtfuse.plugins.launch.gpu import require_gpu

from ..driver.cached import runnable
from ..errors import Error
from ..options import Settings
from ..runtime.backends.base import Backend
from ..runtime.backends.opening import open_backend
from ..runtime.generation.backend import EncoderDecoder
from ..serving.http.options import ServerOptions
from ..serving.http.routes.table import served_paths
from ..serving.http.server import bound_socket, serve
from ..serving.http.service import Service
from .console import plain_warnings, say_rows
from .long_progress import long_progress
from .summary import source_rows


def server_options(arguments: Mapping[str, Any]) -> ServerOptions:
    """From the command's arguments, in which a flag that was left out is None."""
    given = {own.name: arguments[own.name] for own in fields(ServerOptions) if arguments[own.name] is not None}
    if (model := arguments["model"] or arguments["model_id"]) is None:
        raise Error("there is no model to serve; give MODEL, --model-id, or the variable MODEL_ID")
    if os.environ.get("DENSE_PATH"):  # to ignore it would give other vectors than TEI gave
        raise Error("DENSE_PATH is not read; name that Dense module in the checkpoint's modules.json, and unset it")
    if "api_key" not in given and "API_KEY" in os.environ:
        given["api_key"] = ""  # Typer takes an empty variable for none, which would leave the server open
    if "host" not in given:
        with contextlib.suppress(ValueError):  # Docker sets it to the container's name
            given["host"] = str(ipaddress.ip_address(os.environ.get("HOSTNAME", "")))
    return ServerOptions(**given | {"model_id": model})


def serve_model(
    options: ServerOptions,
    settings: Settings,
    source_flags: Sequence[str],
    device: int | None,
    threads: int | None,
    cache_tokens: int | None,
) -> None:
    """`source_flags` are those given that only a source can take. `settings` has their values."""
    if device:
        require_gpu(device)
    if threads:
        os.environ.setdefault("RAYON_NUM_THREADS", str(threads))  # the tokenizer's

    with contextlib.ExitStack() as stack:
        stack.enter_context(plain_warnings())
        listener = stack.enter_context(bound_socket(options.host, options.port))
        with long_progress() as progress:
            found = runnable(options.model_id, replace(settings, progress=progress.stage), device or 0, source_flags)
        rows = source_rows(options.model_id, found.report) if found.report else [("Model", options.model_id)]
        if found.report:
            rows.append(("Cached", f"{found.path}, {'by an earlier start' if found.is_from_cache else 'just now'}"))
        backend = stack.enter_context(contextlib.closing(open_backend(found.path, device=device, threads=threads)))
        if cache_tokens and isinstance(backend, EncoderDecoder):
            backend.limit_cache(cache_tokens)
        service = stack.enter_context(contextlib.closing(Service(backend, options)))
        rows += _service_rows(service, backend)
        serve(service, listener, lambda url: say_rows([*rows, ("Serving", url)]))


def _service_rows(service: Service, backend: Backend) -> list[tuple[str, str]]:
    model = service.model
    rows = [("Runs in", backend.on), ("Routes", " ".join([*served_paths(model), "/health", "/openapi.json"]))]
    rows.append(("Key", "is needed everywhere but at /health" if service.options.api_key else "none is needed"))
    if model.longest and not model.reads_windows:
        rows.append(("Texts", f"are {'cut at' if model.truncates else 'refused past'} {model.longest} tokens"))
    return rows
