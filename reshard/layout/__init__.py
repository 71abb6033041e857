"""Which indices of a tensor each process holds. Plain geometry: no JAX and no devices."""
