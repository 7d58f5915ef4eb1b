"""The quantizers, by what shares a scale: the whole tensor, a row or an MX block."""
