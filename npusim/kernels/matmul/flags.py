"""The flags that the matmul kernels use."""

KEEP, HAND_OVER = 2, 3
"""The unit flag's settings."""

READY, FREE, PARTS_READY, BAND_WRITTEN, BAND_READY = range(5)
"""Cross-core flags: for a tile that is handed over, for the parts of split tiles, and for a band of rewritten B."""
