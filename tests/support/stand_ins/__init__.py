"""A machine with GPUs and TensorRT, made of stand-ins. They test our bookkeeping, and say nothing of TensorRT.

They replace only what is NVIDIA's. Each call is checked against the installed bindings' signature, and against the
rules that NVIDIA documents for it. Full TensorRT's signatures are those of `tensorrt-lean`, its runtime alone.
"""

import gc
import sys
from types import SimpleNamespace

import pytest

from tests.support.stand_ins import tensorrt
from tests.support.stand_ins.driver import Bindings, Driver, GpuArray
from trtfuse.errors import BuildFailed
from trtfuse.formats.distributions import FULL, RTX
from trtfuse.plugins.launch import driver, gpu
from trtfuse.plugins.tensorrt_log import runtime_logger
from trtfuse.verification import engine_trials


class Machine:
    def __init__(self, monkeypatch):
        real = pytest.importorskip("cuda.bindings.driver")
        self._patch, self._bindings = monkeypatch, {RTX: pytest.importorskip(RTX)}
        self._bindings[FULL] = pytest.importorskip("tensorrt_lean")
        self.driver, self.archs = Driver(), []
        self.plans = {}  # by the bytes of the engine's file
        self.faults = {}  # by a candidate's name: "does not build" or a Plan's fault, or a list to take in turn
        self.invalidity = None  # the diagnostics with which TensorRT-RTX refuses every engine
        self.computes, self.loggers = True, {}
        self.clock, self.seconds = 0.0, {}  # a run of each candidate takes this long
        monkeypatch.setattr("cuda.bindings.driver", Bindings(real, self.driver))
        monkeypatch.setattr(gpu, "_find_gpus", lambda: [gpu.Gpu(f"a stand-in sm_{a}", a) for a in self.archs])
        monkeypatch.setattr("trtfuse.driver.engines.run_builder", self._build)
        monkeypatch.setattr("trtfuse.verification.engine_trials.Worker", _InProcess)
        monkeypatch.setattr("trtfuse.timing.time", SimpleNamespace(perf_counter=lambda: self.clock))
        _forget_the_driver()

    def has(self, *archs, full=None, rtx=True):
        """GPUs of these architectures, this version of full TensorRT, and TensorRT-RTX."""
        self.archs = list(archs)
        for name, version in ((FULL, full), (RTX, rtx and self._bindings[RTX].__version__)):
            stand_in = tensorrt.module(name, self._bindings[name], version, self) if version else None
            self._patch.setitem(sys.modules, name, stand_in)
        self._patch.setattr("trtfuse.engine.toolchain._full_version", lambda: tuple(map(int, full.split("."))))
        return self

    @property
    def plan(self):
        """The last one built."""
        return [*self.plans.values()][-1]

    def array(self, value, device=0):
        return GpuArray(self.driver, value, device)

    def close(self):
        if self.driver.blocks or self.driver.streams:  # so that no finalizer meets the next test's driver
            gc.collect()
        _forget_the_driver()

    def _build(self, model, job, path, timings, progress):
        fault = self.faults.get(path.name)
        fault = fault.pop(0) if isinstance(fault, list) else fault
        if fault == "does not build":
            raise BuildFailed(f"TensorRT could not build the engine: no tactic for the {path.name}")
        content = f"ftrt stand-in {len(self.plans)}".encode()
        path.write_bytes(content)
        self.plans[content] = tensorrt.Plan(path.name, model, job, fault)
        version = sys.modules[job.distribution].__version__
        return {"version": version, "activation_bytes": 2_500_000, "unused_inputs": []}, timings


class _InProcess:
    """Stands for the child process that runs an engine, which would not see the other stand-ins."""

    def __init__(self, command):
        self.ask = engine_trials.handler()

    def stop(self):
        del self.ask


def _forget_the_driver():
    for cached in (driver.bindings, driver._primary_context, driver._function, runtime_logger):
        cached.cache_clear()
