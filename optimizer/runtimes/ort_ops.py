def for_the_cpu(m):
    return m
