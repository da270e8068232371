"""The flags that describe the networks and the optimiser of --preset own."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from runtime.blueprints import Blueprint
from runtime.datasets import Data
from runtime.flags import NETWORK, TRAINING, flag

if TYPE_CHECKING:  # at run time, runtime/flags.py combines the classes below with a script's flags
    from train_final import TrainFlags
else:
    TrainFlags = object


@dataclass
class MuonFlags:
    orthogonal: bool = flag(
        False,
        "train the dense convolutions with the optimiser Muon, which needs fewer steps than SGD",
        TRAINING,
        describes="recipe",
    )


@dataclass
class SkeletonFlags(TrainFlags):
    skeleton: str = flag(
        "papers",
        "the layers around a NAS-Bench-201 cell: papers is that benchmark's network; plain, pool3 "
        "and pool4 are smaller CNNs that pool early; mobile and mobile_deep, for the smallest "
        "networks, have strides and make the 3x3 convolutions depthwise-separable",
        NETWORK,
        describes="network",
    )
    stem: str = flag(
        "plain",
        "the first layer, in any --skeleton but papers: white whitens the image's 2x2 patches, "
        "standard also standardises each image, and plain does neither",
        NETWORK,
        choices=("plain", "white", "standard"),
        describes="network",
    )
    head: str = flag(
        "max",
        "the last pooling, in any --skeleton but papers: each feature map's maximum, its mean, or "
        "its mean together with the means of its four quarters",
        NETWORK,
        choices=("max", "mean", "quarters"),
        describes="network",
    )
    views: bool = flag(
        False,
        "in any --skeleton but papers, average the predictions for an image and its left-right "
        "flip. It applies only if training uses that flip.",
        NETWORK,
        describes="network",
    )

    def unused(self) -> dict[str, str]:
        reasons = super().unused()
        if self.skeleton == "papers":
            reasons |= dict.fromkeys(["stem", "head", "views"], "--skeleton is papers")
        elif self.no_flip or (self.mirror and "left-right" not in self.mirror):
            reasons["views"] = "training does not use the left-right flip"
        return reasons

    def blueprint(self) -> Blueprint:
        around = {name: getattr(self, name) for name in AROUND_THE_CELLS}
        return replace(super().blueprint(), **around)

    def build_network(self, data: Data) -> Any:
        # Which flips keep the class is known only once the images have been measured.
        if "left-right" not in self.mirrors(data.spec.shape, data.spec.mirrors):
            self.views = False
        net = super().build_network(data)
        if self.skeleton != "papers":
            net.adapt(data.splits["train"])
        return net


AROUND_THE_CELLS = tuple(SkeletonFlags.__annotations__)
