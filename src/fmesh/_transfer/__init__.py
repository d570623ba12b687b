"""Putting tensors on meshes."""
