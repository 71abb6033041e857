"""Checkpoints in safetensors files, opened and saved in any layout."""
