"""A save: what the ranks tell each other, who writes what, and how copies are compared."""
