"""Chooses a layout for every value of a graph, and compiles it into one per-device program.

`program` is the way in. A graph is given a mesh (`meshes`), stated as a `problem`, solved
(`solver`) and put in order (`schedule`). `memory` and `report` explain the result, and `auto`
searches further.
"""
