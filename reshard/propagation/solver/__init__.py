"""Functions from a `Problem` to the number of one candidate for each of its choices."""
