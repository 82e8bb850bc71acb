"""A call that NVIDIA's bindings would refuse must fail against the stand-ins too."""

import sys

import pytest

import trtfuse
from tests.support.examples import SOURCE
from trtfuse.formats.distributions import FULL, RTX
from trtfuse.plugins.launch.driver import bindings, cuda, use_device
from trtfuse.plugins.tensorrt_log import make_logger


def test_wrong_calls_to_the_driver(machine):
    machine.has(89)
    with pytest.raises(AssertionError, match="no context"):
        cuda("cuMemAlloc", 8)
    with use_device(0):
        stream = cuda("cuStreamCreate", 0)
        assert isinstance(stream, bindings().CUstream)
        with pytest.raises(AttributeError):
            cuda("cuMalloc", 8)
        for call in (
            ("cuMemAlloc",),
            ("cuMemAlloc", 8.0),
            ("cuGraphInstantiate", 1, 0, 0),
            ("cuMemFree", stream),
            ("cuStreamBeginCapture", stream, 1),
        ):
            with pytest.raises(TypeError):
                cuda(*call)


@pytest.mark.parametrize("distribution", [FULL, RTX])
def test_wrong_calls_to_tensorrt(machine, tmp_path, distribution):
    machine.has(89, full="11.2.1" if distribution == FULL else None)
    trtfuse.build(SOURCE, tmp_path / "e", "fp32", verify=False)
    trt = sys.modules[distribution]
    with use_device(0):
        engine = trt.Runtime(make_logger(trt, print)).deserialize_cuda_engine((tmp_path / "e").read_bytes())
        config = engine.create_runtime_config()
        context = engine.create_execution_context(config)
    assert context.set_input_shape("ids", shape=(1, 4))
    for wrong in (
        lambda: trt.Runtime(print),
        lambda: engine.create_execution_context(engine),
        lambda: config.set_execution_context_allocation_strategy(2),
        lambda: context.set_input_shape((1, 4), "ids"),
        lambda: context.set_device_memory(256),
        lambda: context.execute_async_v3(stream=1),
    ):
        with pytest.raises(TypeError, match="incompatible function arguments"):
            wrong()
    with pytest.raises(AttributeError):
        context.execute_async_v2([], 1)
    with pytest.raises(TypeError if distribution == RTX else AttributeError):
        config.cuda_graph_strategy = 1
