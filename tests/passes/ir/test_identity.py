import gc

import onnx_graphsurgeon as gs

from trtfuse.passes.ir.identity import ByIdentity, IdentityMap, IdentitySet


def test_tensors_of_one_name_are_different_keys():
    first, second = gs.Variable("x"), gs.Variable("x")
    assert first == second
    values = IdentityMap([(first, 1)])
    assert (first in values, second in values, values.get(second, 7)) == (True, False, 7)
    values[second] = 2
    del values[first]
    assert [(key is second, value) for key, value in values.items()] == [(True, 2)]
    assert len(IdentitySet([first, second, first])) == 2
    assert IdentitySet([second]) <= IdentitySet([first, second])
    assert not IdentitySet([second]) <= IdentitySet([first])
    assert len({(ByIdentity(first), 0), (ByIdentity(second), 0), (ByIdentity(first), 0)}) == 2


def test_a_new_tensor_never_passes_for_one_that_was_dropped():
    values = IdentityMap((gs.Variable("x"), 0) for _ in range(100))
    members = IdentitySet(gs.Variable("x") for _ in range(100))
    keys = {ByIdentity(gs.Variable("x")) for _ in range(100)}
    gc.collect()
    assert len(values) == len(members) == len(keys) == 100
    assert not any(new in values or new in members or ByIdentity(new) in keys for new in map(gs.Variable, "x" * 100))
