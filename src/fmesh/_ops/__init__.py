"""Operations on live tensors that need the other ranks."""
