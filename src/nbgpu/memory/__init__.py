"""Who holds the GPU's memory, inside the kernel and outside it."""
