"""The one array behind a `DistTensor`: how values get into it, out of it, and through it."""
