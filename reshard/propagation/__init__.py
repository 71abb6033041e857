"""Layouts carried through a traced function, which then runs as one per-device program."""
