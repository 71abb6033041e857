"""What users see of meshes, layouts, tensors and plans: text, pictures and the explorer.

It turns each into the plain data of `reshard.drawing`. `dispatch` has the types that print.
"""
