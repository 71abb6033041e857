"""Checkpoints in any layout. `load`, `save` and `convert` are the ways in.

`format` knows the files, `read` and `write` move the bytes, `lazy` runs a transform on just the
parts that a device needs, and `orbax` has the insides of `reshard.orbax`.
"""
