"""Lazy trees: tensors that record what is done to them, and a Source that carries it out for the wanted boxes."""
