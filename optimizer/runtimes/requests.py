"""A call's inputs, checked and brought to the model's own form, and the way back to the caller's.

A packed model takes three forms: its own, with `cu_seqlens`; padded arrays with a mask; and ragged lists.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtfuse.arrays import as_input, read_sizes
from trtfuse.interface import TOKENS, Interface, Tensor
from trtfuse.passes.packing import CU_SEQLENS, MAX_SEQLEN, Packing
from trtfuse.plugins.errors import Error


@dataclass
class Request:
    interface: Interface
    feed: dict[str, np.ndarray] = field(default_factory=dict)  # packed, it lacks max_seqlen
    sizes: dict[str, int] = field(default_factory=dict)
    real: np.ndarray | None = None  # bool [batch, seq], if padded arrays were packed
    is_ragged: bool = False

    def is_padded_again(self, name: str) -> bool:
        return self.real is not None and name in self.interface.token_outputs

    def shape(self, output: Tensor) -> tuple[int, ...] | None:
        """Of the buffer that the caller may give for it."""
        shape = output.shape_at(self.sizes)
        if shape is None or self.real is None or not self.is_padded_again(output.name):
            return shape
        by_token = (*self.real.shape, *shape[1:])
        return tuple(by_token[axis] for axis in np.argsort(self.interface.token_outputs[output.name]))

    def present(self, name: str, value: np.ndarray, into: np.ndarray | None = None) -> Any:
        """An output in the caller's form. Padding is zeros, and ragged rows are views of one array."""
        order = self.interface.token_outputs.get(name)
        if order is not None and self.is_ragged:
            return [value[start:stop] for start, stop in itertools.pairwise(self.feed[CU_SEQLENS])]
        if order is None or self.real is None:
            return value
        if into is None:
            into = np.empty([(*self.real.shape, *value.shape[1:])[axis] for axis in np.argsort(order)], value.dtype)
        by_token = into.transpose(order)
        by_token[~self.real] = 0
        by_token[self.real] = value[: self.feed[CU_SEQLENS][-1]]
        return into


def read_request(interface: Interface, inputs: Mapping[str, Any]) -> Request:
    request, packing = Request(interface), interface.packing
    if packing is None:
        _read_arrays(request, interface.inputs, inputs)
    elif CU_SEQLENS in inputs or MAX_SEQLEN in inputs:
        _read_packed(request, packing, inputs)
    elif _is_ragged(inputs, packing):
        _read_ragged(request, packing, inputs)
    else:
        _read_padded(request, packing, inputs)
    for axis, size in request.sizes.items():
        if not size and axis != TOKENS:
            name = _input_with(axis, interface, inputs)
            raise Error(f"input {name!r} is empty along its {axis} axis, which must be at least 1")
        if axis.startswith("seq") and interface.longest and size > interface.longest:
            name = _input_with(axis, interface, inputs)
            raise Error(
                f"input {name!r} has a sequence of {size} tokens, and the allowed range is 1 to {interface.longest}"
            )
    return request


def _input_with(axis: str, interface: Interface, inputs: Mapping[str, Any]) -> str:
    if interface.packing:
        return CU_SEQLENS if CU_SEQLENS in inputs else next(iter(interface.packing.orders))
    return next(spec.name for spec in interface.inputs if axis in (spec.shape or ()))


def _require_names(wanted: Sequence[str], inputs: Mapping[str, Any], optional: str | None = None) -> None:
    if missing := [name for name in wanted if name not in inputs]:
        raise Error(f"input {missing[0]!r} is missing; the model takes {', '.join(wanted)}")
    if unknown := [name for name in inputs if name not in wanted and name != optional]:
        raise Error(f"there is no input {unknown[0]!r}; the model takes {', '.join(wanted)}")


def _read_arrays(
    request: Request, specs: Sequence[Tensor], inputs: Mapping[str, Any], optional: str | None = None
) -> None:
    _require_names([spec.name for spec in specs], inputs, optional)
    for spec in specs:
        request.feed[spec.name] = as_input(spec, inputs[spec.name])
        read_sizes(spec, request.feed[spec.name].shape, request.sizes)


def _read_packed(request: Request, packing: Packing, inputs: Mapping[str, Any]) -> None:
    _read_arrays(request, [spec for spec in request.interface.inputs if spec.name != MAX_SEQLEN], inputs, MAX_SEQLEN)
    cu, tokens = request.feed[CU_SEQLENS], request.sizes[TOKENS]
    lengths = np.diff(cu.astype(np.int64))
    if len(cu) < 2 or cu[0] or (lengths < 0).any() or cu[-1] > tokens:
        shown = np.array2string(cu, threshold=16, separator=", ")
        raise Error(
            f"input 'cu_seqlens' is {shown}; it needs 2 entries or more, from 0 to at most {tokens} and never falling"
        )
    bound = np.shape(inputs[MAX_SEQLEN]) if MAX_SEQLEN in inputs else (lengths.max(),)
    if len(bound) != 1 or bound[0] < lengths.max():
        raise Error(
            f"input 'max_seqlen' has shape {list(bound)}; its length must be at least {lengths.max()}, the longest"
        )
    del request.sizes["batch+1"]
    _set_lengths(request, packing, lengths)


def _is_ragged(inputs: Mapping[str, Any], packing: Packing) -> bool:
    """Lists of one length beside a mask are a padded batch, as a tokenizer gives with padding on."""
    rows = inputs.get(next(iter(packing.orders)))
    if not isinstance(rows, list | tuple) and not (isinstance(rows, np.ndarray) and rows.dtype == object):
        return False
    is_padded = packing.dropped in inputs or (packing.dropped is None and _ends_in_padding(inputs, packing))
    return not is_padded or len({len(row) if hasattr(row, "__len__") else None for row in rows}) > 1


def _ends_in_padding(inputs: Mapping[str, Any], packing: Packing) -> bool:
    rows = inputs.get(packing.padding.input, ())
    return any(np.ndim(row) == 1 and len(row) and row[-1] == packing.padding.value for row in rows)


def _read_ragged(request: Request, packing: Packing, inputs: Mapping[str, Any]) -> None:
    specs = [spec for spec in request.interface.inputs if spec.name not in (CU_SEQLENS, MAX_SEQLEN)]
    _require_names([spec.name for spec in specs], inputs, packing.dropped)
    lengths, joined = None, dict(inputs)
    for spec in request.interface.padded_inputs:
        if spec.name in inputs and (spec.name in packing.orders or spec.name == packing.dropped):
            given = inputs[spec.name]
            rows = [as_input(spec, row) for row in given] if hasattr(given, "__iter__") else []
            if not rows or not all(row.ndim for row in rows) or len({row.shape[1:] for row in rows if row.size}) > 1:
                raise Error(f"input {spec.name!r} must be a list of one or more sequences, such as [[7, 8], [9]]")
            own = [len(row) for row in rows]
            if own != (lengths := lengths or own):
                raise Error(f"input {spec.name!r} has sequences of lengths {own[:16]}, and the others {lengths[:16]}")
            joined[spec.name] = np.concatenate([row for row in rows if row.size] or rows)
    if packing.dropped in joined and not packing.padding.real(joined.pop(packing.dropped)[None]).all():
        raise Error(f"input {packing.dropped!r} hides a token of a ragged sequence; leave that token out instead")
    _read_arrays(request, specs, joined)
    request.is_ragged = True
    _set_lengths(request, packing, np.array(lengths))


def _read_padded(request: Request, packing: Packing, inputs: Mapping[str, Any]) -> None:
    _read_arrays(request, request.interface.padded_inputs, inputs)
    name, padding = packing.padding.input, packing.padding
    given = request.feed[name]
    if not given.size:
        return
    if packing.dropped and not np.isin(given, (0, 1)).all():
        raise Error(f"input {name!r} holds {given[~np.isin(given, (0, 1))][0]}, and a packed model's mask is 0 or 1")
    real = padding.marked(given)
    if (late := (real[:, 1:] > real[:, :-1]).any(1)).any():
        fault = f"row {late.argmax()} of input {name!r} has a real token after padding"
        raise Error(f"{fault}, and a packed model means right padding; pad on the right, or use varlen inside")
    request.feed = {key: value for key, value in request.feed.items() if key != packing.dropped}
    request.feed |= {key: request.feed[key].transpose(order)[real] for key, order in packing.orders.items()}
    request.real, request.sizes[TOKENS] = real, int(real.sum())
    _set_lengths(request, packing, real.sum(1))


def _set_lengths(request: Request, packing: Packing, lengths: np.ndarray) -> None:
    if request.sizes.setdefault("batch", len(lengths)) != len(lengths):
        raise Error(
            f"there are {len(lengths)} sequences, and the per-sequence inputs have {request.sizes['batch']} rows"
        )
    request.sizes["seq"] = max(1, int(lengths.max()))
    request.feed[CU_SEQLENS] = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    name, value = packing.padding.input, packing.padding.value
    if packing.dropped is None and (request.feed[name][: lengths.sum()] == value).any():
        raise Error(
            f"input {name!r} holds the padding id {value} inside a sequence; leave it out, or use varlen inside"
        )
