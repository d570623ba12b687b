"""The driver of a save, and who writes what."""
