"""`Transfer`: a transform and a move, prepared once and run often."""
