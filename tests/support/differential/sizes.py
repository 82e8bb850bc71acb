"""Shape arithmetic that passes for something simpler at small sizes."""

THRESHOLDS = {0: [2, 4, 8, 20, 32, 64], 1: [2, 5, 16, 64, 256, 512, 600, 1024]}  # by axis: the batch, the length


def threshold(m, axis):
    return m.pick(THRESHOLDS[axis])


def size(m, axis):
    """An int64 scalar from 1 to the size of the batch (axis 0) or to the length (axis 1)."""
    op, whole, step = m.op, m.sizes[axis], threshold(m, axis)

    def length_of(tensor, axis=0):
        return op("Gather", op("Shape", tensor), axis)

    forms = {
        "all": lambda: whole,
        "min": lambda: op("Min", whole, step),
        "where": lambda: op("Where", op("Greater", whole, step), step, whole),
        "chunks": lambda: op("Div", op("Add", whole, step - 1), step),
        "remainder": lambda: op("Add", op("Mod", op("Sub", whole, 1), step), 1),
        "excess": lambda: op("Max", op("Sub", whole, step), 1),
        "half": lambda: op("Cast<to = 7>", op("Ceil", op("Mul", m.floats(whole), 0.5))),
        "sliced": lambda: length_of(op("Slice", "ids", [0], [step], [axis]), axis),
        "steps": lambda: length_of(op("Range", 0, whole, step)),
    }
    return forms[m.choose(f"size of axis {axis} by {step}", forms)]()


def some_of(m, x, axis):
    """Part of `x` along the batch or the length, and never nothing."""
    op, step, end = m.op, threshold(m, axis), 2**63 - 1
    forms = {
        "first": lambda: op("Slice", x, [0], [step], [axis]),
        "last": lambda: op("Slice", x, [-step], [end], [axis]),
        "every": lambda: op("Slice", x, [0], [end], [axis], [step]),
        "range": lambda: op(f"Gather<axis = {axis}>", x, op("Range", 0, m.sizes[axis], step)),
        "counted": lambda: op("Slice", x, [0], op("Unsqueeze", size(m, axis), [0]), [axis]),
        "reversed": lambda: op("Slice", x, [-1], [-step - 1], [axis], [-1]),
    }
    return forms[m.choose(f"part of axis {axis} by {step}", forms)]()
