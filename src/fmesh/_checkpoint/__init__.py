"""Checkpoints: the formats, then saving and loading, then the tools built on those."""
