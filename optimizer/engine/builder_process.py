"""The child process that `builder.py` starts, with the arguments FOLDER and ENGINE.

It reads the model and the job from FOLDER, writes ENGINE, and reports events to stdout as JSON lines.
"""

import importlib
import json
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trtfuse.plugins.register import register_plugins, take_plugin_failures
from trtfuse.plugins.tensorrt_log import make_logger

from ..formats.distributions import RTX, RTX_DEFAULT_GPUS

Send = Callable[..., None]
_ACTIVATIONS = re.compile(r"Total Activation Memory: (\d+)")  # logged once for each profile
_UNUSED_INPUT = re.compile(r"^Unused Input: (.+)$|Input Tensor (.+) is unused or used only at compile-time", re.M)


def build(trt: Any, folder: Path, engine: Path, job: dict[str, Any], send: Send) -> bool:
    log: list[str] = []
    logger = make_logger(trt, lambda message: send(error=message), log.append)
    if job["plugins"]:
        register_plugins(job["plugins"])
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(folder / "model.onnx")):
        # The log has them too, after a dump of the node.
        send(causes=[str(parser.get_error(index)) for index in range(parser.num_errors)])
        return False

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and it leaves fp32 products the 10 bits of fp16
    config.progress_monitor = monitor = _monitor(trt, send)  # noqa: F841  (TensorRT holds no reference of its own)
    for shapes in job["profiles"]:
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            if -1 in tuple(tensor.shape):
                profile.set_shape(tensor.name, *shapes[tensor.name])
        config.add_optimization_profile(profile)
    if job["workspace"]:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, job["workspace"])
    if job["distribution"] == RTX and tuple(job["gpus"]) != RTX_DEFAULT_GPUS:
        config.num_compute_capabilities = len(job["gpus"])
        for index, gpu in enumerate(job["gpus"]):
            config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{gpu}"), index)
    cache = folder / "timing.cache"
    if cache.exists():
        timings = config.create_timing_cache(cache.read_bytes())
        if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):
            send(error="the timing cache is damaged, or from another GPU or TensorRT version; delete it")
            return False

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        return False
    try:
        engine.write_bytes(memoryview(plan))
        if cache.exists():
            cache.write_bytes(memoryview(config.get_timing_cache().serialize()))
    except OSError as error:
        send(cannot_write=error.strerror)
        return False
    activation_bytes = max(map(int, _ACTIVATIONS.findall("\n".join(log))), default=None)
    unused = sorted({direct or indirect for direct, indirect in _UNUSED_INPUT.findall("\n".join(log))})
    send(built={"version": trt.__version__, "activation_bytes": activation_bytes, "unused_inputs": unused})
    return True


def _monitor(trt: Any, send: Send) -> Any:
    totals: dict[str, int] = {}

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            totals[name] = steps
            send(progress=[name, 0, steps])

        def step_complete(self, name: str, step: int) -> bool:
            send(progress=[name, step + 1, totals.get(name, 0)])
            return True

        def phase_finish(self, name: str) -> None:
            totals.pop(name, None)

    return Monitor()


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes
    os._exit(1)


def main() -> None:
    folder, engine = map(Path, sys.argv[1:])
    events, lock = os.fdopen(os.dup(1), "w"), threading.Lock()
    os.dup2(2, 1)  # whatever the libraries print must not mix with the events
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    def send(**event: object) -> None:
        with lock:
            print(json.dumps(event), file=events, flush=True)

    job = json.loads((folder / "job.json").read_text())
    try:
        succeeded = build(importlib.import_module(job["distribution"]), folder, engine, job, send)
    except Exception as error:
        send(error=f"{type(error).__name__}: {error}")
        succeeded = False
    send(plugin_failures=take_plugin_failures())
    os._exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
