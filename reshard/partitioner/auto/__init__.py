"""The search behind `auto_parallel`, which also chooses the arguments' layouts, within a budget."""
