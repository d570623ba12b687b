"""Meshes as values, and the rank arithmetic behind them. This package does not import torch."""
