"""Softmax and the normalisations: a statistic of each line of a tensor, and then a pass that applies it."""
