"""Verify a compiled graph in ONNX Runtime, in the way that suits its source."""

import contextlib
from dataclasses import replace

from ..compiler.stages import Compiled
from ..errors import CheckFailed
from ..formats.profiles import ProfileSpec
from ..formats.report import Verification
from ..onnx_model.cpu_runner import GraphRunner, RunFailed
from ..onnx_model.light_model import LightModel
from ..onnx_model.quantizers import Quantizers
from ..options import Settings
from ..verification.compare import Subject, also_as_loaded, verify_result
from ..verification.eight_bits import verify_quantized_source
from ..verification.quantizer_cuts import CutRunner, quantizer_inputs
from ..verification.reference import Reference
from ..verification.unread_inputs import require_inputs_read


def graph_subject(compiled: Compiled, result: LightModel, settings: Settings) -> Subject:
    source, graph, metadata = compiled.source, compiled.graph, compiled.metadata
    try:
        runner = GraphRunner(result)
    except RunFailed as error:
        raise CheckFailed(f"verification failed: the result does not load: {error}") from None
    require_inputs_read(source.model.proto.graph, result.proto.graph, graph.packing)
    profiles = ProfileSpec(settings).ranges_to_verify(metadata.interface)
    subject = Subject(run=runner.run, ran="graph", on=runner.name, metadata=metadata, profiles=profiles)
    # On a CPU, `load` multiplies the codes themselves, where the stored graph turns them back into floats.
    return also_as_loaded(subject, result, device=None) if metadata.quantize == "int8" else subject


def verify_graph(reference: Reference, compiled: Compiled, result: LightModel, settings: Settings) -> Verification:
    source, graph, metadata = compiled.source, compiled.graph, compiled.metadata
    subject = graph_subject(compiled, result, settings)
    rounds_alike = metadata.precision == "fp32" and not (graph.packing or metadata.quantize or graph.dropped_quantizers)
    if not rounds_alike and Quantizers(source.model).nodes:
        return verify_quantized_source(reference, subject, result, settings.tolerance)
    try:
        return verify_result(reference, replace(subject, graph=graph), settings.tolerance)
    except CheckFailed:
        if rounds_alike and quantizer_inputs(graph, source.model):
            with contextlib.suppress(CheckFailed, RunFailed):  # the first failure is the more useful one
                pieces = CutRunner(graph, source.model)
                return verify_result(reference, replace(subject, run=pieces.run, on=pieces.name), settings.tolerance)
        raise
