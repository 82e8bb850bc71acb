"""Refuse the inputs for which a result is not known to equal its source."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trtfuse.passes.ir.packing import CU_SEQLENS

from ..errors import Error
from ..formats.interface import Interface


def enforce_on_padded(interface: Interface, feed: Mapping[str, np.ndarray]) -> None:
    """For a model that takes the source's own inputs."""
    assumes = interface.assumes
    for name in assumes.binary_masks:
        if np.count_nonzero(wrong := feed[name] != feed[name].astype(bool)):
            raise Error(f"input {name!r} holds {feed[name][wrong][0]}, and the optimized model's mask is 0 or 1")
    if assumes.pad_ids or assumes.real_columns or assumes.nonempty:
        padding = interface.paddings[0]
        real = padding.real(feed[padding.input])
        enforce_pad_ids(interface, feed, real)
        _require_tokens(interface, real.sum(1).tolist())
        for column in assumes.real_columns:
            if -real.shape[1] <= column < real.shape[1] and (rows := real.any(1) & ~real[:, column]).any():
                _pooled_at_padding(interface, column, int(rows.argmax()))


def enforce_pad_ids(interface: Interface, feed: Mapping[str, np.ndarray], real: np.ndarray) -> None:
    for name, pad_id in interface.assumes.pad_ids.items():
        padded = feed[name].reshape(real.shape)[~real]
        if (wrong := padded != pad_id).any():
            raise Error(
                f"input {name!r} holds {padded[wrong][0]} at a padded position, and this model finds the padding "
                f"by the id {pad_id}; pad with that"
            )


def enforce_on_packed(interface: Interface, feed: Mapping[str, np.ndarray], lengths: Sequence[int]) -> None:
    """For a packed model, whichever form its inputs came in."""
    for name, pad_id in interface.assumes.pad_ids.items() if interface.assumes.leading_token else ():
        starts = feed[CU_SEQLENS][:-1][np.array(lengths) > 0]
        if (feed[name][starts] == pad_id).any():
            raise Error(
                f"a sequence of input {name!r} starts with the pad id {pad_id}, so the model would pool padding"
            )
    _require_tokens(interface, lengths)
    for column in interface.assumes.real_columns:
        if rows := [row for row, length in enumerate(lengths) if 0 < length <= column]:
            raise Error(f"sequence {rows[0]} has {lengths[rows[0]]} tokens, and the model pools at column {column}")


def _require_tokens(interface: Interface, lengths: Sequence[int]) -> None:
    if interface.assumes.nonempty and 0 in lengths:
        raise Error(f"sequence {list(lengths).index(0)} has no token, and the model would pool another one's")


def _pooled_at_padding(interface: Interface, column: int, row: int) -> None:
    fault = f"the model pools at column {column}, which is padding in row {row}"
    advice = "pad on the other side, or use varlen off"
    if all("seq" not in (output.shape or ()) for output in interface.outputs):
        raise Error(f"{fault}; {advice}")
    # The per-token outputs are right, and may be all that the caller wants.
    warnings.warn(f"{fault}, so that row's pooled outputs are not the source's; {advice}", stacklevel=5)


def require_no_pads(interface: Interface, inputs: Mapping[str, Any]) -> None:
    """For sequences that come without their mask: refuse them if they look like a padded batch.

    That is, they have one length, and end in an id that may be the pad id, twice over or in some of them only.
    """
    assert interface.packing is not None
    tables = [spec for spec in interface.padded_inputs if spec.limit and spec.name in interface.packing.orders]
    words = max(tables, key=lambda spec: spec.limit or 0, default=None)
    rows = inputs.get(words.name, []) if words else []
    if words is None or len({len(row) for row in rows}) != 1 or len(rows[0]) < 2 or np.ndim(rows[0]) != 1:
        return
    ends = np.array([row[-2:] for row in rows])
    for pad_id in dict.fromkeys([*interface.assumes.pad_ids.values(), *words.marks, 0]):
        is_pad = ends == pad_id
        if is_pad.all(1).any() or (is_pad[:, 1].any() and not is_pad[:, 1].all()):
            raise Error(
                f"input {words.name!r} looks padded with {pad_id}, and {interface.packing.dropped!r} is missing; "
                "give the mask, with all ones if those are tokens, or leave the pads out"
            )
