"""Serve a deployed model with the real tritonserver: `python -m tests.serve_check SERVER_ENVIRONMENT`."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import onnx
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.support.compare import assert_close, run
from tests.support.encoders import encoder, feed
from tests.support.sentences import AWKWARD_TEXTS, SENTENCES

REQUESTS = 64
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@contextlib.contextmanager
def server(environment, repository):
    (home,) = environment.glob("lib/python*/site-packages/pytriton/tritonserver")
    version = home.parents[2].name.removeprefix("python")
    shutil.copy(home / "python_backend_stubs" / version / "triton_python_backend_stub", home / "backends/python")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ask = [environment / "bin/python", "-c", "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"]
    env = os.environ | {
        "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": subprocess.check_output(ask, text=True).strip(),  # the stub loads libpython
    }
    flags = {"model-repository": repository, "backend-directory": home / "backends", "exit-timeout-secs": 5}
    flags |= {"grpc-address": "127.0.0.1", "grpc-port": port, "allow-http": "false", "allow-metrics": "false"}
    command = [home / "bin/tritonserver", *(f"--{name}={value}" for name, value in flags.items())]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, env=env, stdout=log, stderr=log) as process:
        try:
            client, deadline = triton.InferenceServerClient(f"127.0.0.1:{port}"), time.monotonic() + 120
            while not is_ready(client):
                assert process.poll() is None and time.monotonic() < deadline, "the server did not start"
                time.sleep(0.2)
            yield client
        except BaseException:
            log.seek(0)
            print(log.read()[-4000:], file=sys.stderr)
            raise
        finally:
            process.terminate()


def is_ready(client):
    with contextlib.suppress(InferenceServerException):
        return client.is_server_ready()


def send(client, model, arrays):
    future, inputs = Future(), []
    for name, x in arrays.items():
        inputs.append(
            triton.InferInput(name, x.shape, "BYTES" if x.dtype == object else "INT64").set_data_from_numpy(x)
        )
    client.async_infer(model, inputs, lambda result, error: future.set_result(error or result))
    return future


def ask_at_once(client, model, requests, bad):
    """The answers, the one to `bad`, which is sent among them, and the number of batches."""
    middle = len(requests) // 2
    futures = [send(client, model, arrays) for arrays in (*requests[:middle], bad, *requests[middle:])]
    answers = [future.result(60) for future in futures]
    refusal = str(answers.pop(middle))
    (statistics,) = client.get_inference_statistics(model).model_stats
    assert not any(isinstance(got, Exception) for got in answers), answers
    assert statistics.execution_count < len(requests), statistics
    return answers, refusal, statistics.execution_count


def deploy(model, repository, *flags):
    command = "deploy", model, "-o", repository, "--precision", "fp32", *flags
    subprocess.run([sys.executable, "-m", "trtfuse", *command], check=True)


def check_ids(client, source):
    rng = np.random.default_rng(0)
    lengths = [rng.integers(1, 49, 1 + (index % 8 == 0)) for index in range(REQUESTS)]  # some have two sequences
    cases = [feed(source, own, own.max()) for own in lengths]
    requests = [{"ids": inputs["ids"]} if real.all() else inputs for inputs, real in cases]
    answers, refusal, batches = ask_at_once(client, "encoder", requests, {"ids": np.array([[1, 999]])})
    assert "'ids' holds 999" in refusal
    for (inputs, real), got in zip(cases, answers, strict=True):
        want = run(source, inputs)
        assert_close(got.as_numpy("total")[real], want["total"][real])
        assert_close(got.as_numpy("pooled"), want["pooled"])
    print(f"{REQUESTS} answers match the source, in {batches} batches; a bad request failed alone")


def check_text(client):
    from sentence_transformers import SentenceTransformer

    def request(texts):
        return {"text": np.array([[text.encode()] for text in texts], object)}

    cases = [*([text] for text in (*AWKWARD_TEXTS, *SENTENCES)), SENTENCES[:3], AWKWARD_TEXTS[:5]]
    answers, refusal, batches = ask_at_once(client, "embedder", list(map(request, cases)), request(["a " * 2**20]))
    assert "the limit is 1048576" in refusal
    peer = SentenceTransformer(EMBEDDER, device="cpu")
    for texts, got in zip(cases, answers, strict=True):
        assert_close(got.as_numpy("sentence_embedding"), peer.encode(texts))
    print(f"{len(cases)} answers match sentence-transformers, in {batches} batches; one too large failed alone")


def main(environment):
    source = encoder(layers=2, mutation="sum out", head="mean")
    has_peer = importlib.util.find_spec("sentence_transformers") is not None
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(source, path := Path(folder, "encoder.onnx"))
        deploy(path, repository := f"{folder}/models")
        if has_peer:
            deploy(EMBEDDER, repository, "--name", "embedder")
        with server(Path(environment).absolute(), repository) as client:
            check_ids(client, source)
            if has_peer:
                check_text(client)
            else:
                print("Skipped the text requests: they need the export extra and sentence-transformers.")


if __name__ == "__main__":
    main(*sys.argv[1:])
