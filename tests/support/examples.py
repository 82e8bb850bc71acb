"""One small encoder, a batch in each of its forms, and what the tests expect of them."""

from tests.support.compare import packed, run
from tests.support.encoders import encoder, feed

SOURCE = encoder(mutation="sum out", head="mean")  # gives "total" for each token and "pooled" for each sequence
INPUTS, REAL = feed(SOURCE)
WANT = run(SOURCE, INPUTS)
RAGGED = [ids[real].tolist() for ids, real in zip(INPUTS["ids"], REAL)]
PACKED = packed(INPUTS, REAL)


# Of `encoder()`.
COUNTS = {"FusedAttention": 1, "EmbedNorm": 1, "SkipNorm": 2, "FullyConnected": 4}
