"""Verify a result that was made earlier, such as a fused file or an engine on disk."""

from dataclasses import replace

import msgspec

from trtfuse.passes.ir.assumptions import Assumptions
from trtfuse.passes.varlen.remove_padding import Removal

from ..compiler.pipeline import fuse
from ..compiler.stages import Fused
from ..errors import CheckFailed
from ..formats.interface import Interface, NotRecorded
from ..formats.profiles import ProfileSpec
from ..formats.report import Verification
from ..onnx_model.light_model import LightModel
from ..onnx_model.quantizers import is_quantized
from ..options import Settings
from ..runtime.backends.base import Backend
from ..runtime.backends.ort import ExactGraph
from .compare import Subject, also_as_loaded, engine_subject
from .eight_bits import verify_any
from .engine_trials import EngineTrials, with_each_kernel_set
from .reference import Reference
from .unread_inputs import require_inputs_read


def verify_stored(model: LightModel, backend: Backend, settings: Settings) -> Verification:
    """Compare what `backend` runs with the source `model`, which is fused again to learn what its inputs are."""
    interface = backend.metadata.interface
    fused = fuse(model, settings, longest=interface.longest or 0)
    source, own = fused.source, fused.interface
    if backend.metadata.target == "source":  # trtfuse did not write it, so it declares nothing
        interface = replace(own, inputs=interface.inputs, assumes=NotRecorded())
    names = sorted(tensor.name for tensor in interface.padded_inputs or interface.inputs)
    wanted = sorted(spec.name for spec in source.signature.inputs)
    if names != wanted or (own.packing and not interface.packing):
        raise CheckFailed(f"verification failed: the inputs are {names}, not {[spec.name for spec in own.inputs]}")
    if backend.model is not None:
        require_inputs_read(source.model.proto.graph, backend.model.proto.graph, interface.packing)
    if interface.assumes == NotRecorded() and interface.paddings:
        interface = replace(interface, assumes=_derived_assumptions(fused, interface))
    metadata = msgspec.structs.replace(backend.metadata, interface=interface)
    if backend.ran == "engine":
        trials, reference = EngineTrials(backend), Reference(source)
        engine = engine_subject(trials, metadata, backend.profiles)
        return with_each_kernel_set(trials, lambda: verify_any(reference, engine, None, settings.tolerance))
    else:
        shortest = replace(own, longest=min(filter(None, (own.longest, interface.longest)), default=None))
        subject = Subject(
            run=backend.compute,
            ran=backend.ran,
            on=backend.on,
            metadata=metadata,
            profiles=ProfileSpec(settings).ranges_to_verify(shortest),
            is_slow=backend.is_slow,
        )
    # A graph that keeps its source's quantizers is held to the usual tolerance, which any other order of sums can miss.
    if isinstance(backend, ExactGraph) and (metadata.quantize or not is_quantized(backend.model)):
        subject = also_as_loaded(subject, backend.model, device=0)
    return verify_any(Reference(source), subject, backend.model, settings.tolerance)


def _derived_assumptions(fused: Fused, interface: Interface) -> Assumptions:
    """A file that records no assumptions has the same ones as a result made now."""
    assumes = fused.source.signature.assumes
    return assumes | fused.packable.assumes if interface.packing and isinstance(fused.packable, Removal) else assumes
