"""The server that people write themselves, which calls sentence-transformers for each request.

python -m benchmarks.serving.plain MODEL. At /threads the calls run side by side, and at /serial one after another.
"""

import base64
import signal
import sys

import uvicorn
from sentence_transformers import SentenceTransformer
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from trtfuse.serving.http.server import bound_socket


def main(name: str) -> None:
    model = SentenceTransformer(name, device="cpu")

    async def embeddings(request: Request) -> JSONResponse:
        texts = (await request.json())["input"]
        is_serial = request.path_params["way"] == "serial"
        vectors = model.encode(texts) if is_serial else await run_in_threadpool(model.encode, texts)
        return JSONResponse({"data": [{"embedding": base64.b64encode(row.tobytes()).decode()} for row in vectors]})

    app = Starlette(routes=[Route("/{way}", embeddings, methods=["POST"])])
    listener = bound_socket("127.0.0.1", 0)
    listener.listen()
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600)).run([listener])


if __name__ == "__main__":
    main(sys.argv[1])
