"""Replace attention's ONNX body with one that ONNX Runtime runs fast on a CPU, and that is equal on real tokens."""

import onnx

from trtfuse.plugins.ops.attention import FusedAttention
from trtfuse.plugins.ops.base import DOMAIN, OPSET
from trtfuse.plugins.ops.catalog import OPS

_CONTRIB = "com.microsoft"


def _ints(**values: list[int]) -> str:
    return " ".join(f"{name} = Constant<value_ints = {value}>()" for name, value in values.items())


def _attention(attrs: dict[str, int], padding: str, scale: float) -> str:
    width = attrs["heads"] * attrs["head_size"]
    bounds = {f"{x}_{end}": [attrs[f"{x}_offset"] + more] for x in "qkv" for end, more in (("from", 0), ("to", width))}
    attend = f"{_CONTRIB}.MultiHeadAttention<num_heads = {attrs['heads']}, scale = {scale:e}"
    if padding != "Packed":
        cuts = " ".join(f"{x}_own = Slice({x}, {x}_from, {x}_to, last)" for x in "qkv")
        mask = "real = Cast<to = 9>(mask)  ones = Cast<to = 6>(real)" if padding else ""
        extra = (', mask_filter_value = -3e38>(q_own, k_own, v_own, "", ones)') if padding else ">(q_own, k_own, v_own)"
        return f"{_ints(last=[-1], **bounds)} {cuts} {mask} out = {attend}{extra}"
    # One sequence at a time, so that no padding is computed or copied.
    cuts = " ".join(
        f"""{x}_starts = Concat<axis = 0>(start, {x}_from)  {x}_ends = Concat<axis = 0>(end, {x}_to)
        {x}_rows = Slice({x}, {x}_starts, {x}_ends)  {x}_own = Unsqueeze({x}_rows, first)"""
        for x in "qkv"
    )
    return f"""
        {_ints(first=[0], second=[1], last=[-1], huge=[2**31], **bounds)}
        cu = Cast<to = 7>(cu_seqlens)
        tokens = Shape<end = 1>(q)
        inner = Slice(cu, second, huge)
        all_ends = Concat<axis = 0>(inner, tokens)
        filled = Less(cu, all_ends)
        starts = Compress(cu, filled)
        ends = Compress(all_ends, filled)
        count = Size(starts)
        none = SequenceEmpty()
        parts = Loop(count, "", none) <body = each (int64 i, bool go, seq(float) done) => (bool on, seq(float) more) {{
            on = Identity(go)
            index = Unsqueeze(i, first)
            start = Gather(starts, index)
            end = Gather(ends, index)
            {cuts}
            context = {attend}>(q_own, k_own, v_own)
            more = SequenceInsert(done, context)
        }}>
        joined = ConcatFromSequence<axis = 1>(parts)
        out = Squeeze(joined, first)
    """


def _body(node: onnx.NodeProto) -> str | None:
    op, attrs = OPS[node.op_type], {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    if (
        not isinstance(op, FusedAttention)
        or op.bias
        or max(attrs["before"], attrs["after"]) >= 0
        or attrs["scale"] <= 0
    ):
        return None
    return _attention(attrs, op.padding, attrs["scale"])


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
