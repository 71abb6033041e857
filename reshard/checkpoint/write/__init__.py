"""Writing files once each, and replacing a checkpoint in one step, so that a kill loses nothing."""
