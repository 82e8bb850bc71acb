"""The plugins' registration, driven through NVIDIA's Python layer and registry as the builder would drive it."""

import functools
import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import trtfuse
from tests.support import lean
from tests.support.encoders import encoder
from tests.support.kernel_cases import attention_case, norm_case
from trtfuse.plugins import register
from trtfuse.plugins.launch import gpu
from trtfuse.plugins.ops import attention, skip_norm
from trtfuse.plugins.ops.base import PluginOp
from trtfuse.plugins.ops.catalog import OPS
from trtfuse.plugins.ops.embed_norm import EmbedNorm

if not (importlib.util.find_spec("tensorrt_lean") and importlib.util.find_spec("triton")):
    pytest.skip("needs tensorrt-lean and Triton", allow_module_level=True)

ARCH = 80
CASES = [attention_case(op, [70, 3], "float16", 12, 64, spare=4) for op in attention.VARIANTS]
CASES += [norm_case(op, 9, 768, "bfloat16", "float32") for op in (*skip_norm.VARIANTS, EmbedNorm(tables=3))]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.op.op_type)


@pytest.fixture(scope="module")
def in_child():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@functools.cache
def tensorrt():
    trt = lean.install()
    gpu._find_gpus = lambda: [gpu.Gpu("the builder's", ARCH), gpu.Gpu("the session's", 89)]
    register.current_device = lambda: 1
    trtfuse.register_plugins(["SkipNorm"])
    trtfuse.register_plugins()
    return trt


def fields_of(op_types):
    registry = tensorrt().get_plugin_registry()
    return [[field.name for field in registry.get_creator(name, "1", "trtfuse").field_names] for name in op_types]


def create(case, request):
    trt = tensorrt()
    kinds = {int: (np.int64, trt.PluginFieldType.INT64), float: (np.float32, trt.PluginFieldType.FLOAT32)}
    creator = trt.get_plugin_registry().get_creator(case.op.op_type, "1", "trtfuse")
    values = {name: np.array([case.attrs[name]], kinds[kind][0]) for name, kind in case.op.attributes.items()}
    fields = [trt.PluginField(name, values[name], kinds[kind][1]) for name, kind in case.op.attributes.items()]
    asked = getattr(trt.QuickPluginCreationRequest, request)
    plugin = creator.create_plugin(
        case.op.op_type, "trtfuse", trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD, asked
    )
    types = [getattr(trt, x.dtype) for x in case.operands]
    names = {getattr(trt, name): name for name in ("float32", "float16", "bfloat16")}
    results = plugin.get_output_data_types(types, [len(x.shape) for x in case.operands])
    return plugin, types, results, [names[result] for result in results]


def as_the_builder_sees(case):
    """Only the widths and the weights are static."""
    for name, x in zip(case.op.inputs, case.operands):
        is_weight, is_wide = (
            name.startswith(("table", "relative", "gamma", "beta")),
            name in ("q", "k", "v", "x", "residual"),
        )
        yield [
            lean.Size(size, is_weight or (is_wide and axis == len(x.shape) - 1)) for axis, size in enumerate(x.shape)
        ]


def ahead_of_time(case):
    plugin, types, results, dtypes = create(case, "STRICT_AOT")
    inputs = list(as_the_builder_sees(case))
    outputs = plugin.get_output_shapes(inputs, [], lean.Expressions())
    described = [
        lean.Described([size.value if size.is_static else -1 for size in shape], dtype)
        for shape, dtype in zip([*inputs, *outputs], [*types, *results])
    ]
    launch, scalars = SimpleNamespace(), lean.Scalars()
    plugin.set_tactic(0)
    plugin.get_launch_params(inputs, described, len(inputs), launch, scalars, lean.Expressions())
    name, ptx = plugin.get_kernel(
        [d.desc for d in described[: len(inputs)]], [d.desc for d in described[len(inputs) :]]
    )
    return {
        "results": [(tuple(size.value for size in shape), dtype) for shape, dtype in zip(outputs, dtypes)],
        "grid": (launch.grid_x.value, launch.grid_y.value, launch.grid_z.value),
        "follows_shapes": not launch.grid_x.is_static,
        "block": (launch.block_x.value, launch.block_y.value, launch.block_z.value),
        "shared": launch.shared_mem.value,
        "scalars": [scalars[index].value for index in range(scalars.nbSymExprs)],
        "kernel": (name, ptx.decode()),
    }


def just_in_time(case):
    calls = []
    plugin, types, results, _ = create(case, "STRICT_JIT")
    shapes = [x.shape for x in (*case.operands, *case.op.results(case.operands, case.attrs))]
    descs = [lean.Described(shape, dtype).desc for shape, dtype in zip(shapes, [*types, *results])]
    register.launch_op, count = lambda *arguments: calls.append(arguments), len(types)
    pointers, strides = [256 * (index + 1) for index in range(len(shapes))], [None] * len(shapes)
    plugin.enqueue(descs[:count], descs[count:], pointers[:count], pointers[count:], strides, strides, 7)
    return calls, pointers, [field.name for field in plugin.get_fields_to_serialize()]


def test_every_plugin_is_in_the_registry_with_its_attributes(in_child):
    plugins = {name: list(op.attributes) for name, op in OPS.items() if isinstance(op, PluginOp)}
    assert in_child(fields_of, list(plugins)) == list(plugins.values())


@each_case
def test_the_embedded_kernel_is_launched_as_ours_is(in_child, case):
    from trtfuse.plugins.launch.ptx import compile_kernel

    attrs = {
        name: float(np.float32(value)) if isinstance(value, float) else value for name, value in case.attrs.items()
    }
    launch, results = case.op.launch(case.operands, attrs, ARCH), case.op.results(case.operands, attrs)
    kernel = compile_kernel(case.op, case.operands, attrs, launch, ARCH)
    assert in_child(ahead_of_time, case) == {
        "results": [(x.shape, x.dtype) for x in results],
        "grid": launch.grid,
        "follows_shapes": True,
        "block": (kernel.threads, 1, 1),
        "shared": kernel.shared,
        "scalars": list(launch.scalars.values()),
        "kernel": (kernel.name, kernel.ptx),
    }


@each_case
def test_the_jit_form_takes_the_drivers_launch_path(in_child, case):
    calls, pointers, stored = in_child(just_in_time, case)
    assert calls == [(case.op, case.operands, pytest.approx(case.attrs), pointers, 7, 89)]
    assert stored == list(case.op.attributes)


def failures_of(case):
    with pytest.raises(KeyError):
        ahead_of_time(case)
    return register.take_plugin_failures(), register.take_plugin_failures()


def test_what_a_callback_raises_is_kept_for_the_user(in_child):
    no_tile_fits = attention_case(attention.FusedAttention(), [3], head_size=512)
    (failure,), later = in_child(failures_of, no_tile_fits)
    assert failure.startswith("plugin FusedAttention raised KeyError")
    assert later == []


@pytest.mark.parametrize("jit", [False, True])
def test_a_flag_chooses_the_form(jit):
    nodes = trtfuse.optimize(encoder(), jit=jit, verify=False).model.graph.node
    chosen = [{a.name: a for a in node.attribute} for node in nodes if isinstance(OPS.get(node.op_type), PluginOp)]
    assert [(attrs["plugin_namespace"].s, attrs["aot"].i) for attrs in chosen] == [(b"trtfuse", int(not jit))] * 4
