"""The Backend and its process groups, `bind` and `unbind`."""
