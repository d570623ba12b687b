"""What `clip_grad_norm_` is made of: which ranks hold each gradient, the one all-reduce, and its verdict."""
