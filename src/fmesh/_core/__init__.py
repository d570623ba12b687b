"""Torch-free helpers for every package: errors, phrases for messages, argument checks, values and threads."""
