"""What TensorRT's manual says of two forms of attention that ONNX Runtime lacks, in ops that it has."""

import re

import onnx

from trtfuse.onnx_model.light_model import LightModel

_BROADCAST_MASK = """
    $queries = Shape<start = 2, end = 3>({q})
    $keys = Shape<start = 2, end = 3>({k})
    $ones = Constant<value_ints = [1, 1]>()
    $shape = Concat<axis = 0>($ones, $queries, $keys)
    $mask = Expand({mask}, $shape)
"""
# A row's sequence is the number of starts at or before it. Rows past the last sequence come out as NaN.
_PACKED = """
    $zero = Constant<value_int = 0>()
    $one = Constant<value_int = 1>()
    $first = Constant<value_ints = [0]>()
    $second = Constant<value_ints = [1]>()
    $last = Constant<value_int = -1>()
    $sizes = Shape({q})
    $count = Gather($sizes, $zero)
    $rows = Range($zero, $count, $one)
    $column = Unsqueeze($rows, $second)
    $cu = Cast<to = 7>({cu})
    $begun = GreaterOrEqual($column, $cu)
    $counted = Cast<to = 7>($begun)
    $query_sequence = ReduceSum($counted, $second)
    $key_sequence = Transpose($query_sequence)
    $same = Equal($query_sequence, $key_sequence)
    $earlier = LessOrEqual($rows, $column)
    $visible = And($same, {causal})
    $q3 = Transpose<perm = [1, 0, 2]>({q})
    $k3 = Transpose<perm = [1, 0, 2]>({k})
    $v3 = Transpose<perm = [1, 0, 2]>({v})
    $q = Unsqueeze($q3, $first)
    $k = Unsqueeze($k3, $first)
    $v = Unsqueeze($v3, $first)
    $attended = Attention<scale = 1.0>($q, $k, $v, $visible)
    $by_head = Squeeze($attended, $first)
    $by_row = Transpose<perm = [1, 0, 2]>($by_head)
    $end = Gather($cu, $last)
    $is_used = Less($column, $end)
    $used = Unsqueeze($is_used, $second)
    $minus = Constant<value_float = -1.0>()
    $nan = Sqrt($minus)
    $fill = CastLike($nan, $by_row)
    {output} = Where($used, $by_row, $fill)
"""


def runnable(model):
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    nodes = []
    for index, node in enumerate(proto.graph.node):
        if node.op_type == "TRT_Attention":
            nodes += _parse(_packed_attention(node), index)
            continue
        if node.op_type == "Attention" and len(node.input) > 3:
            nodes += _parse(_BROADCAST_MASK.format(q=node.input[0], k=node.input[1], mask=node.input[3]), index)
            node.input[3] = nodes[-1].output[0]
        nodes.append(node)
    graph = onnx.GraphProto(node=nodes)
    proto.graph.ClearField("node")
    proto.graph.MergeFrom(graph)
    return LightModel(proto, model.weights)


def _packed_attention(node):
    attrs = {attribute.name: attribute.s.decode() for attribute in node.attribute}
    q, k, v, mask, query_lengths, kv_lengths = node.input
    assert (attrs["query_form"], attrs["kv_form"], mask) == ("packed_nhd", "packed_nhd", "")
    assert query_lengths != kv_lengths
    causal = {"none": "$same", "upper_left": "$earlier"}[attrs["causal_kind"]]
    return _PACKED.format(q=q, k=k, v=v, cu=kv_lengths, causal=causal, output=node.output[0])


def _parse(text, index):
    """`$name` is a tensor of the text's own. The others' names need not be identifiers."""
    nodes = []
    for output, op, inputs in re.findall(r"^ +(\S+) = (.*)\((.*)\)$", text.replace("$", f"standin{index}_"), re.M):
        nodes.append(onnx.parser.parse_node(f"y = {op}()"))
        nodes[-1].input.extend(inputs.split(", ") if inputs else [])
        nodes[-1].output[0] = output
    return nodes
