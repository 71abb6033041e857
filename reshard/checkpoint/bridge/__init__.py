"""The insides of `reshard.orbax`. Only these files need Orbax."""
