"""Move JAX tensors between layouts, push weights to a server, and parallelise a training step."""

from reshard import functions
from reshard.checkpoint.load import load
from reshard.checkpoint.save import save
from reshard.devices.simulation import simulate_devices
from reshard.hardware.machine import Machine, Topology
from reshard.hardware.options import Options
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Partial, Placement, ReduceType, Replicated, Shard
from reshard.layout.rules import Rules
from reshard.layout.spec import TensorSpec
from reshard.planner.plan import Plan, plan
from reshard.rules.registry import register_spmd_rule
from reshard.tensor.dist_tensor import DistTensor
from reshard.tensor.tree import plan_tree, reshard
from reshard.transfer.remote.publisher import Publisher
from reshard.transfer.remote.subscriber import Subscriber
from reshard.transfer.transfer import Transfer
from reshard.transforms.auto_parallel.api import auto_parallel
from reshard.transforms.like import like
from reshard.transforms.local_map import local_map
from reshard.transforms.microbatched import microbatched
from reshard.transforms.optimizer import shard_optimizer
from reshard.transforms.pipeline import pipeline
from reshard.transforms.spmd import constrain, spmd
from reshard.views.explorer import explore

__version__ = "0.1.0"

__all__ = [
    "DistTensor",
    "Machine",
    "Options",
    "Partial",
    "Placement",
    "Plan",
    "ProcessMesh",
    "Publisher",
    "ReduceType",
    "Replicated",
    "Rules",
    "Shard",
    "Subscriber",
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
    "microbatched",
    "pipeline",
    "plan",
    "plan_tree",
    "register_spmd_rule",
    "reshard",
    "save",
    "shard_optimizer",
    "simulate_devices",
    "spmd",
]
