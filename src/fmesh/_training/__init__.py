"""What a training loop needs beside its checkpoints."""
