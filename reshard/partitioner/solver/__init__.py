"""Solves a problem: quickly by mini-bucket elimination, or exactly as a mixed-integer program."""
