"""The public calls that write, read and manage checkpoints."""
