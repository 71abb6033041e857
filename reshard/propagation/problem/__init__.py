"""The choice of layouts as plain data: nodes, their candidates, and what those cost."""
