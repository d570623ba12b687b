"""Meshes as values, and the rank arithmetic behind them. No torch."""
