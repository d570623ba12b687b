"""Every private torch name and every difference between torch versions lives in this package.

`tests/torch_layer/test_torch_internals.py` lists the names, so that a new torch fails there first.
"""
