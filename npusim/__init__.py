"""A cycle-approximate simulator of a Da Vinci-like NPU."""
