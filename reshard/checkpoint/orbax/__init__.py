"""The insides of `reshard.orbax`: tensors as leaves for Orbax, and its leaves as sources."""
