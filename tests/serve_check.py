"""Serve a deployed model with the real tritonserver: `python -m tests.serve_check SERVER_ENVIRONMENT`."""

import contextlib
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

REQUESTS = 64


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
        return client.is_model_ready("encoder")


def send(client, arrays):
    future = Future()
    inputs = [triton.InferInput(name, x.shape, "INT64").set_data_from_numpy(x) for name, x in arrays.items()]
    client.async_infer("encoder", inputs, lambda result, error: future.set_result(error or result))
    return future


def main(environment):
    source, rng = encoder(layers=2, mutation="sum out", head="mean"), np.random.default_rng(0)
    lengths = [rng.integers(1, 49, 1 + (index % 8 == 0)) for index in range(REQUESTS)]  # some have two sequences
    cases = [feed(source, own, own.max()) for own in lengths]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(source, path := Path(folder, "encoder.onnx"))
        deploy = "deploy", path, "-o", f"{folder}/models", "--backend", "python", "--precision", "fp32"
        subprocess.run([sys.executable, "-m", "trtfuse", *deploy], check=True)
        with server(Path(environment).absolute(), f"{folder}/models") as client:
            requests = [{"ids": inputs["ids"]} if real.all() else inputs for inputs, real in cases]
            requests.insert(REQUESTS // 2, {"ids": np.array([[1, 999]])})
            answers = [future.result(60) for future in [send(client, arrays) for arrays in requests]]
            (statistics,) = client.get_inference_statistics("encoder").model_stats
    assert "'ids' holds 999" in str(answers.pop(REQUESTS // 2))
    for (inputs, real), got in zip(cases, answers, strict=True):
        assert not isinstance(got, Exception), got
        want = run(source, inputs)
        assert_close(got.as_numpy("total")[real], want["total"][real])
        assert_close(got.as_numpy("pooled"), want["pooled"])
    assert statistics.execution_count < REQUESTS, statistics
    print(f"{REQUESTS} answers match the source, in {statistics.execution_count} batches; a bad request failed alone")


if __name__ == "__main__":
    main(*sys.argv[1:])
