"""npusim's own `triton.language`. It runs a program on NumPy, and records what it did as a list of nodes."""
