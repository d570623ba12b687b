"""Tensors apart from any job: shards as values, per-rank values, ties, dtypes and host memory."""
