"""The registry: every move that the planner can make, one transition a file.

`base` has `ReshardFunction`, and `step` what one returns. `s_to_r` and its like are transitions.
`exchange` makes any other move, with the help of `delivery` and `assembly`.
"""

from reshard.collectives.cost import Cost
from reshard.functions.base import ReshardFunction
from reshard.functions.exchange import ExchangeReshardFunction
from reshard.functions.p_to_p import PToPReshardFunction
from reshard.functions.p_to_r import PToRReshardFunction
from reshard.functions.p_to_s import PToSReshardFunction
from reshard.functions.r_to_p import RToPReshardFunction
from reshard.functions.r_to_s import RToSReshardFunction
from reshard.functions.registry import choose_reshard_function, register_reshard_function
from reshard.functions.s_to_p import SToPReshardFunction
from reshard.functions.s_to_r import SToRReshardFunction
from reshard.functions.s_to_s import SToSReshardFunction
from reshard.functions.step import Move, Step

__all__ = [
    "Cost",
    "ExchangeReshardFunction",
    "Move",
    "PToPReshardFunction",
    "PToRReshardFunction",
    "PToSReshardFunction",
    "RToPReshardFunction",
    "RToSReshardFunction",
    "ReshardFunction",
    "SToPReshardFunction",
    "SToRReshardFunction",
    "SToSReshardFunction",
    "Step",
    "choose_reshard_function",
    "register_reshard_function",
]
