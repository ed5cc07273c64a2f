"""The shapes that the speed targets are stated for."""

# (K, N) of Llama 3 8B's linears: QKV, attention output, gate and up, down.
SMALL_LINEARS = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]
# Llama 3 70B's sizes, and its linears.
HIDDEN, QKV, INTERMEDIATE = 8192, 10240, 28672
LARGE_LINEARS = [(HIDDEN, QKV), (HIDDEN, HIDDEN), (HIDDEN, 2 * INTERMEDIATE), (INTERMEDIATE, HIDDEN)]
DECODE_ROWS = [1, 8, 32]
PREFILL_ROWS = 4096
NORM_EPS = 1e-5


def shard(features: int, ranks: int) -> int:
    """A rank's features. They stay aligned where the ranks do not divide them."""
    return features // ranks // 128 * 128
