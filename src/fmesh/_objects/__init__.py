"""Modules, optimizers and other objects: taking their state, and giving it back."""
