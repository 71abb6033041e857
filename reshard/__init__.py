"""Move JAX tensors between layouts, push weights to a server, and parallelise a training step."""

from reshard import functions
from reshard.checkpoint.loading import load
from reshard.checkpoint.saving import save
from reshard.devices import simulate_devices
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Partial, Placement, ReduceType, Replicated, Shard
from reshard.layout.rules import Rules
from reshard.layout.spec import TensorSpec
from reshard.machine import Machine, Topology
from reshard.notebook import explore
from reshard.options import Options
from reshard.planner.plan import Plan, plan
from reshard.propagation.rules.registry import register_spmd_rule
from reshard.tensor import DistTensor
from reshard.transfer.transfer import Transfer
from reshard.transforms.auto import auto_parallel
from reshard.transforms.like import like
from reshard.transforms.local_map import local_map
from reshard.transforms.optimizer import shard_optimizer
from reshard.transforms.spmd import constrain, spmd
from reshard.tree import plan_tree, reshard

__version__ = "0.1.0"

__all__ = [
    "DistTensor",
    "Machine",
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
    "Transfer",
    "auto_parallel",
    "constrain",
    "explore",
    "functions",
    "like",
    "load",
    "local_map",
    "plan",
    "plan_tree",
    "register_spmd_rule",
    "reshard",
    "save",
    "shard_optimizer",
    "simulate_devices",
    "spmd",
]
