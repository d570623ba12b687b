"""Checkpoints. docs/format.md specifies the files, and docs/architecture.md maps these modules."""
