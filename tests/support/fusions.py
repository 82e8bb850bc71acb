"""Reuse a fused graph between calls of the API, as the driver does between the attempts of one call."""

from dataclasses import replace

from trtfuse.compiler.fuse import fuse
from trtfuse.options import silent

KEPT = 16  # tests of one model are neighbours
# Only the stages after fusion read these settings.
LATER = {"precision": None, "varlen": None, "target": None, "keep_fp32": (), "verify": True, "progress": silent}


class SharedFusions:
    """Its `fuse` runs the real one, unless the same model was fused in the same way a moment ago."""

    def __init__(self):
        self._fused = {}

    def fuse(self, bundle, settings, profiles=None, **options):
        reads_files = bundle.model.paths or bundle.is_checkpoint or bundle.text or settings.samples
        has_side_effects = settings.before or settings.after or settings.dump
        if reads_files or has_side_effects:
            return fuse(bundle, settings, profiles=profiles, **options)

        request = replace(bundle, model=None), replace(settings, **LATER), profiles and vars(profiles), options
        key = bundle.model.whole().SerializeToString(), repr(request)
        if key not in self._fused:
            if len(self._fused) == KEPT:
                del self._fused[next(iter(self._fused))]
            self._fused[key] = fuse(bundle, settings, profiles=profiles, **options)
        return self._fused[key]
