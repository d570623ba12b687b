"""Whole tensors in safetensors files: one file, or a Hugging Face folder."""
