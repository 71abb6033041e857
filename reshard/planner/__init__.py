"""Search over the registry, the plans that it finds, and the programs that run them."""
