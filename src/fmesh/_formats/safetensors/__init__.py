"""A safetensors file, or a Hugging Face folder of them, for reading."""
