"""States the choice of layouts as numbers: each op's candidates, and the moves between them.

`nodes` flattens the graph, `candidates` proposes strategies, and `choices` builds the `problem`.
"""
