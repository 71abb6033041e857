"""The mesh axes of a plan in its caller's terms.

A route may run on axes that the caller never named: on the one axis of the union of two meshes, or
on the two axes that one of the target's has been split into.
"""

from __future__ import annotations

import itertools

from reshard.functions.edges import Edge
from reshard.layout.mesh import ProcessMesh, union_mesh

BETWEEN_MESHES = "between meshes"


def axes_in_words(edge: Edge, asked: ProcessMesh) -> str:
    """Return the axes that an edge runs along. `asked` is the mesh of the caller's target."""
    mesh = edge.source.process_mesh
    if union_mesh(mesh, edge.target.process_mesh).size > mesh.size:
        return BETWEEN_MESHES
    names = dict(zip(mesh.dim_names, renamed(mesh, asked).dim_names, strict=True))
    return ",".join(names[axis] for axis in edge.mesh_axes)


def renamed(mesh: ProcessMesh, asked: ProcessMesh) -> ProcessMesh:
    """Return a mesh in which both parts of a split axis are named after the caller's axis.

    >>> split = ProcessMesh([[0, 1], [2, 3]], ["tp_host", "tp"])
    >>> renamed(split, ProcessMesh(range(4), ["tp"])).dim_names
    ('tp.outer', 'tp.inner')
    >>> renamed(split, split).dim_names
    ('tp_host', 'tp')
    """
    names: dict[str, str] = {}
    for outer, inner in itertools.pairwise(mesh.dim_names):
        if outer == f"{inner}_host" and outer not in asked.dim_names and inner in asked.dim_names:
            names |= {outer: f"{inner}.outer", inner: f"{inner}.inner"}
    is_taken = not set(names.values()).isdisjoint(mesh.dim_names)
    if not names or is_taken or mesh.process_ids != asked.process_ids:
        return mesh
    return ProcessMesh(mesh.mesh, [names.get(name, name) for name in mesh.dim_names])
