"""Whether data parallelism in stock PyTorch gives one device's gradients, and what to scale them by."""
