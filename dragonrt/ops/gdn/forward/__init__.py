"""The designs of the forward pass: a module of kernels and launches for each."""
