"""torch's distributed checkpoint, for reading."""
