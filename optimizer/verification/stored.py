"""Verify a result that was made earlier, such as a fused file or an engine on disk."""

import contextlib
from dataclasses import replace

from trtfuse.passes.ir.declined import Declined
from trtfuse.passes.varlen.remove_padding import obstacle, packing_of

from ..compiler.pipeline import fuse
from ..errors import CheckFailed
from ..formats.report import Verification
from ..onnx_model.light_model import LightModel
from ..options import Settings
from ..runtime.backends.base import Backend
from .compare import Subject, engine_subject, load_reference, verify_result
from .engine_trials import EngineTrials


def verify_stored(model: LightModel, backend: Backend, settings: Settings) -> Verification:
    """Compare what `backend` runs with the source `model`, which is fused again to learn what its inputs are."""
    interface = backend.metadata.interface
    fused = fuse(model, settings, longest=interface.longest or 0)
    source, graph, packing = fused.source, fused.graph, fused.graph.packing
    if interface.packing and not packing:
        with contextlib.suppress(Declined):  # the inputs then differ, which is reported below
            packing = None if obstacle(graph) else packing_of(graph)
    signature = source.signature
    sample = signature.feed(signature.sizes(1, 1), "right")
    names = sorted(tensor.name for tensor in interface.inputs)
    wanted = sorted(packing.pack(sample) if packing else sample)
    if names != wanted:
        raise CheckFailed(f"verification failed: the inputs are {names}, not {wanted}")
    if backend.ran == "engine":
        subject = engine_subject(EngineTrials(backend), backend.metadata, backend.profiles, packing)
    else:
        precision = backend.metadata.precision
        subject = Subject(run=backend.compute, ran=backend.ran, on=backend.on, precision=precision, packing=packing)
    longest = None if backend.is_slow else min(filter(None, (signature.longest, interface.longest)), default=None)
    return verify_result(source, load_reference(source), replace(subject, longest=longest))
