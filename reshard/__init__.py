"""Move JAX tensors between any two layouts, in the fewest bytes, by a plan that you can read."""

from reshard import functions
from reshard.checkpoint.loading import load
from reshard.checkpoint.saving import save
from reshard.devices import simulate_devices
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Partial, Placement, ReduceType, Replicated, Shard
from reshard.layout.rules import Rules
from reshard.layout.spec import TensorSpec
from reshard.notebook import explore
from reshard.options import Options, Topology
from reshard.planner.plan import Plan
from reshard.planner.planning import plan
from reshard.tensor import DistTensor
from reshard.tree import plan_tree, reshard

__version__ = "0.1.0"

__all__ = [
    "DistTensor",
    "Options",
    "Partial",
    "Placement",
    "Plan",
    "ProcessMesh",
    "ReduceType",
    "Replicated",
    "Rules",
    "Shard",
    "TensorDistAttr",
    "TensorSpec",
    "Topology",
    "explore",
    "functions",
    "load",
    "plan",
    "plan_tree",
    "reshard",
    "save",
    "simulate_devices",
]
