"""Which keys each query sees."""

import numpy as np

from .sizes import size


def visible(m):
    """What broadcasts to bool [batch, 1, queries, keys]."""
    op, keys = m.op, m.op("Unsqueeze", m.real, [1, 2])
    distance, reach = op("Abs", m.ahead), m.pick([2, 8, 64, 300, 520])

    def window():
        m.notes.append(f"reach {reach}")
        return op("LessOrEqual", distance, reach)

    def stripe():
        start = m.choose("stripe at", [40, 200, 590, 1030])
        return op("And", op("GreaterOrEqual", distance, start), op("Less", distance, start + 20))

    def assigned():
        """The first columns are set through a slice, which is narrower for a short input."""
        first = op("Slice", band := window(), [0], [4], [1])
        return op("Concat<axis = 1>", op("Expand", True, op("Shape", first)), op("Slice", band, [4], [2**62], [1]))

    blocks = op("Div", m.columns, m.pick([4, 64, 512]))
    bands = {
        "causal": lambda: op("LessOrEqual", m.ahead, 0),
        "strict": lambda: op("Less", m.ahead, 0),
        "not itself": lambda: op("Not", op("Equal", m.ahead, 0)),
        "window": window,
        "causal window": lambda: op("And", window(), op("LessOrEqual", m.ahead, 0)),
        "computed window": lambda: op("Less", distance, size(m, 1)),
        "far stripe": lambda: op("Or", window(), stripe()),
        "gap": lambda: op("Not", stripe()),
        "dilated": lambda: op("Or", window(), op("Equal", op("Mod", distance, m.pick([3, 128, 600])), 0)),
        "global columns": lambda: op("Or", window(), op("Less", m.columns, 3)),
        "assigned columns": assigned,
        "blocks": lambda: op("Equal", blocks, op("Unsqueeze", blocks, [1])),
    }
    if m.chance(0.4):
        return keys
    m.band = m.choose("band", bands)
    return op("And", keys, bands[m.band]())


def masked(m, scores, seen):
    op, lowest = m.op, float(np.finfo("f").min)
    forms = {
        "where": lambda: op("Where", seen, scores, m.pick([-1e4, -1e9, lowest])),
        "lowest": lambda: op("Add", scores, op("Where", seen, 0.0, lowest)),
        "product": lambda: op("Add", scores, op("Mul", op("Sub", 1.0, m.floats(seen)), -1e4)),
    }
    if m.band in ("strict", "not itself"):  # a real query may see nothing, and scores near -1e4 are mostly rounding
        del forms["product"]
    return forms[m.choose("fill", forms)]()
