"""`DistTensor`, and trees of tensors.

`dist_tensor` has the class, `dist_array` its pytree leaf, and `operators` its arithmetic. `tree`
has `reshard` and `plan_tree`. `leaves` and `models` alone know which types a tree may hold.
"""
