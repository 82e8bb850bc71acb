"""Replace attention's ONNX body with one that ONNX Runtime runs fast on a CPU, and that is equal on real tokens."""

import onnx

from trtfuse.plugins.ops.attention import FusedAttention, columns_of, heads_of, softcap_of
from trtfuse.plugins.ops.base import DOMAIN, OPSET, Attributes
from trtfuse.plugins.ops.catalog import OPS

_CONTRIB = "com.microsoft"
_BLOCK = 256  # queries at a time, where scores are stored. Memory then grows with the length, and not with its square.
_ANY = 2**40  # a distance that no sequence reaches


def _ints(**values: list[int]) -> str:
    return " ".join(f"{name} = Constant<value_ints = {value}>()" for name, value in values.items())


def _is_plain(attrs: Attributes) -> bool:
    """Whether MultiHeadAttention can compute it, which is the faster op and stores no scores."""
    has_band = max(attrs["before"], attrs["after"]) >= 0
    return not has_band and heads_of("k", attrs) == attrs["heads"] and not softcap_of(attrs)


def _constants(attrs: Attributes) -> str:
    columns = {x: columns_of(x, attrs) for x in "qkv"}
    bounds = {f"{x}_{end}": [at] for x, own in columns.items() for end, at in (("from", own.start), ("to", own.stop))}
    before, after = (attrs[side] if attrs[side] >= 0 else _ANY for side in ("before", "after"))
    return f"""
        {_ints(first=[0], second=[1], last=[-1], huge=[_ANY], behind=[-before], ahead=[after], **bounds)}
        zero = Constant<value_int = 0>()  one = Constant<value_int = 1>()
        shown = Constant<value_float = 0.0>()  hidden = Constant<value_float = -3e38>()
    """


def _attend(attrs: Attributes, mask: str = "") -> str:
    """The call on `q_own`, `k_own` and `v_own`. The mask is int32 [batch, keys] if plain, and else a bias."""
    if _is_plain(attrs):
        options = f"num_heads = {attrs['heads']}, scale = {attrs['scale']:.9e}, mask_filter_value = -3e38"
        further = f', "", {mask}' if mask else ""
        return f"{_CONTRIB}.MultiHeadAttention<{options}>(q_own, k_own, v_own{further})"
    sizes = f"q_num_heads = {attrs['heads']}, kv_num_heads = {heads_of('k', attrs)}"
    factors = f"scale = {attrs['scale']:.9e}, softcap = {softcap_of(attrs):.9e}"
    return f"Attention<{sizes}, {factors}>(q_own, k_own, v_own, {mask})"


def _band(q_start: str, q_end: str, k_start: str, k_end: str) -> str:
    """Computes `band`, bool [queries, keys], for these ranges of positions."""
    return f"""
        q_first = Squeeze({q_start})  q_limit = Squeeze({q_end})  query = Range(q_first, q_limit, one)
        k_first = Squeeze({k_start})  k_limit = Squeeze({k_end})  key = Range(k_first, k_limit, one)
        query_2d = Unsqueeze(query, second)
        lowest_key = Add(query_2d, behind)  highest_key = Add(query_2d, ahead)
        left = GreaterOrEqual(key, lowest_key)  right = LessOrEqual(key, highest_key)
        band = And(left, right)
    """


def _padded(attrs: Attributes, is_masked: bool) -> str:
    lines = [_constants(attrs), *(f"{x}_own = Slice({x}, {x}_from, {x}_to, last)" for x in "qkv")]
    lines.append("real = Cast<to = 9>(mask)" if is_masked else "")
    if _is_plain(attrs):
        lines.append(
            f"ones = Cast<to = 6>(real)  out = {_attend(attrs, 'ones')}" if is_masked else f"out = {_attend(attrs)}"
        )
        return "\n".join(lines)
    lines.append("queries = Shape<start = 1, end = 2>(q)  keys = Shape<start = 1, end = 2>(k)")
    lines.append(_band("first", "queries", "first", "keys"))
    if is_masked:
        lines.append(f"{_ints(middle=[1, 2])}  real_4d = Unsqueeze(real, middle)  visible = And(band, real_4d)")
    lines.append(f"added = Where({'visible' if is_masked else 'band'}, shown, hidden)  out = {_attend(attrs, 'added')}")
    return "\n".join(lines)


def _packed(attrs: Attributes) -> str:
    """One sequence, or one block of its queries, at a time. No padding is computed or copied."""
    cuts = " ".join(
        f"""{x}_starts = Concat<axis = 0>({rows}_start, {x}_from)  {x}_ends = Concat<axis = 0>({rows}_end, {x}_to)
        {x}_rows = Slice({x}, {x}_starts, {x}_ends)  {x}_own = Unsqueeze({x}_rows, first)"""
        for x, rows in zip("qkv", ("query", "key", "key"))
    )
    attend = f"context = {_attend(attrs)}"
    if not _is_plain(attrs):
        band = _band("query_start", "query_end", "key_start", "key_end")
        attend = f"{band}  added = Where(band, shown, hidden)  context = {_attend(attrs, 'added')}"
    return f"""
        {_constants(attrs)}
        block = Constant<value_int = {_ANY if _is_plain(attrs) else _BLOCK}>()
        cu = Cast<to = 7>(cu_seqlens)
        tokens = Shape<end = 1>(q)
        inner = Slice(cu, second, huge)
        all_ends = Concat<axis = 0>(inner, tokens)
        starts = Unsqueeze(cu, second)
        ends = Unsqueeze(all_ends, second)
        token_count = Squeeze(tokens)
        offsets = Range(zero, token_count, block)
        block_starts = Add(starts, offsets)
        filled_2d = Less(block_starts, ends)
        filled = Reshape(filled_2d, last)
        full_ends = Add(block_starts, block)
        block_ends = Min(full_ends, ends)
        earliest = Add(block_starts, behind)
        reach_starts = Max(earliest, starts)
        latest = Add(block_ends, ahead)
        reach_ends = Min(latest, ends)
        query_starts = Compress(block_starts, filled)  query_ends = Compress(block_ends, filled)
        key_starts = Compress(reach_starts, filled)  key_ends = Compress(reach_ends, filled)
        count = Size(query_starts)
        none = SequenceEmpty()
        parts = Loop(count, "", none) <body = each (int64 i, bool go, seq(float) done) => (bool on, seq(float) more) {{
            on = Identity(go)
            index = Unsqueeze(i, first)
            query_start = Gather(query_starts, index)  query_end = Gather(query_ends, index)
            key_start = Gather(key_starts, index)  key_end = Gather(key_ends, index)
            {cuts}
            {attend}
            more = SequenceInsert(done, context)
        }}>
        joined = ConcatFromSequence<axis = 1>(parts)
        out = Squeeze(joined, first)
    """


def _body(node: onnx.NodeProto) -> str | None:
    op, attrs = OPS[node.op_type], {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    if not isinstance(op, FusedAttention) or op.bias or attrs["scale"] <= 0:
        return None
    return _packed(attrs) if op.padding == "Packed" else _padded(attrs, is_masked=bool(op.padding))


def for_the_cpu(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replace the bodies in place. `model` must be all fp32."""
    made: dict[tuple[str, str], str] = {}
    for node in model.graph.node:
        if node.domain == DOMAIN and node.op_type in OPS and (body := _body(node)):
            op, key = OPS[node.op_type], (node.op_type, body)
            if key not in made:
                made[key] = f"{node.op_type}OnCpu{len(made)}"
                header = f'<domain: "{DOMAIN}", opset_import: ["": {OPSET}, "{_CONTRIB}": 1]>'
                signature = f"{made[key]} ({', '.join(op.inputs)}) => ({', '.join(op.outputs)})"
                model.functions.append(onnx.parser.parse_function(f"{header} {signature} {{{body}}}"))
            node.op_type = made[key]
            del node.attribute[:]
    if made and all(entry.domain != _CONTRIB for entry in model.opset_import):
        model.opset_import.add(domain=_CONTRIB, version=1)
    return model
