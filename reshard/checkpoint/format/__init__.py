"""What is on disk: safetensors headers, indexes and per-rank files, ours and other tools'."""
