"""Choosing the layouts of the arguments too, within a budget of memory."""
