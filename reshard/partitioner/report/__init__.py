"""The `Explanation` of a partitioned function: its moves, time and memory, in the user's names."""
