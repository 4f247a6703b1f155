"""The sampler process, and its client in the kernel."""
