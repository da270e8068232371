"""The CPU kernels' released names. The kernels themselves are in backends/."""

from torch import nn

from backends.kernels import Separable, add_pools, pointwise, pool_slot, takes_whole

__all__ = ["Separable", "accelerate", "add_pools", "pointwise", "pool_slot", "takes_whole"]


def accelerate(net: nn.Module) -> None:
    """Leaves the network as it is: the scripts reach the kernels without changing its layers."""
