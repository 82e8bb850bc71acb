"""What runs in the child process that `builder.py` starts."""

import importlib
import re
from pathlib import Path
from typing import Any

from trtfuse.plugins.register import register_plugins, take_plugin_failures
from trtfuse.plugins.tensorrt_log import make_logger

from ..formats.distributions import RTX, RTX_DEFAULT_GPUS
from ..processes import notify

_ACTIVATIONS = re.compile(r"Total Activation Memory: (\d+)")  # logged once for each profile
_UNUSED_INPUT = re.compile(r"^Unused Input: (.+)$|Input Tensor (.+) is unused or used only at compile-time", re.M)


def handle(folder: Path, engine: Path, job: dict[str, Any]) -> tuple[dict[str, Any] | None, list[str]]:
    """Returns what `build` does, and the failures of our plugins, which TensorRT's errors do not explain."""
    built = None
    try:
        built = build(importlib.import_module(job["distribution"]), folder, engine, job)
    except Exception as error:
        notify("error", f"{type(error).__name__}: {error}")
    return built, take_plugin_failures()


def build(trt: Any, folder: Path, engine: Path, job: dict[str, Any]) -> dict[str, Any] | None:
    """Write `engine` from the model in `folder`. Returns facts about it, or None if it failed."""
    log: list[str] = []
    logger = make_logger(trt, lambda message: notify("error", message), log.append)
    if job["plugins"]:
        register_plugins(job["plugins"])
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(folder / "model.onnx")):
        if parser.num_errors:
            notify("forget_errors")  # the log has the same, after a dump of the node
        for index in range(parser.num_errors):
            notify("error", str(parser.get_error(index)))
        return None

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and it leaves fp32 products the 10 bits of fp16
    config.progress_monitor = monitor = _monitor(trt)  # noqa: F841  (TensorRT holds no reference of its own)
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
            notify("error", "the timing cache is damaged, or from another GPU or TensorRT version; delete it")
            return None

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        return None
    try:
        engine.write_bytes(memoryview(plan))
        if cache.exists():
            cache.write_bytes(memoryview(config.get_timing_cache().serialize()))
    except OSError as error:
        notify("cannot_write", error.strerror)
        return None
    activation_bytes = max(map(int, _ACTIVATIONS.findall("\n".join(log))), default=None)
    unused = sorted({direct or indirect for direct, indirect in _UNUSED_INPUT.findall("\n".join(log))})
    return {"version": trt.__version__, "activation_bytes": activation_bytes, "unused_inputs": unused}


def _monitor(trt: Any) -> Any:
    totals: dict[str, int] = {}

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            totals[name] = steps
            notify("progress", name, 0, steps)

        def step_complete(self, name: str, step: int) -> bool:
            notify("progress", name, step + 1, totals.get(name, 0))
            return True

        def phase_finish(self, name: str) -> None:
            totals.pop(name, None)

    return Monitor()
