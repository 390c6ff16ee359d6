"""One fabric with no kernels: torch.distributed moves the rows, and torch places them."""
