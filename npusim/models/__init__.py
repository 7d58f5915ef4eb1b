"""Whole language models: their time from a config.json, and their tokens from a checkpoint."""
