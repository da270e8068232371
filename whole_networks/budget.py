"""How large the networks of --preset own are, and how long they train, on this data and device.

Every training takes roughly the default's time, so a smaller network trains for more epochs.
The figures for a GPU are estimates, and have not been tried on one.
"""

import math
from typing import Any

from runtime.datasets import Data
from runtime.presets import Settings
from train_final import FEWEST_STEPS
from whole_networks import recipe

# The default network's multiply-adds, on a CPU, for a small data set of this image size.
_MADDS, _AT_SIDE, _SMALL_DATA_SET = 22e6, 32, 4000
_MOST_GROWTH = 4  # with more images it grows as their square root, up to this factor
_GPU_FACTOR = 16  # a GPU's network has this many times the multiply-adds
_LARGEST = 2  # no network has more than this many times the default's, or it would train too little

_IMAGES_SHOWN = 72_000  # over all epochs of the final training, on a CPU
_GPU_LENGTH = 3  # a GPU's training shows this many times as many
_FEWEST_EPOCHS, _MOST_EPOCHS = 10, 200
# A smaller network may have 1.5 times the default's epochs or, if that is more, the cube root of
# how many times smaller it is. Tiny networks are far from converged after the default's epochs.
_LONGER, _LONGEST = 1.5, 4
_WARM_UP_PARTS = 6  # the warm-up is one of this many equal parts of the epochs

_SEARCH_SHARE = 1 / 5  # of its final training, for which the search trains a network
_MOST_SEARCH_MADDS = 3.5e11  # in all forward passes of such a short training, on a CPU
_SEPARABLE_SLOWNESS = 3  # such convolutions take this many times as long for each multiply-add


class Budget:
    def __init__(self, flags: Any, data: Data) -> None:
        self.batch_size, train = flags.batch_size, data.splits["train"]
        self.on_gpu = train.device.type == "cuda"
        self.images = len(train)  # of the final training
        if "val" in data.catalog.drawn:  # which trains on the search's validation images too
            self.images += len(data.splits["val"])

        speed = _GPU_FACTOR if self.on_gpu else 1
        side = math.prod(data.spec.shape[1:]) ** 0.5
        growth = min(_MOST_GROWTH, max(1, self.images / _SMALL_DATA_SET) ** 0.5)
        self.image_scale = side / _AT_SIDE
        self.madds = _MADDS * speed * self.image_scale * growth  # of the default network
        self.most_madds = _LARGEST * self.madds

        shown = max(_IMAGES_SHOWN, _FEWEST_EPOCHS * self.images)
        self.shown = min(shown * (_GPU_LENGTH if self.on_gpu else 1), _MOST_EPOCHS * self.images)

        affordable = _MOST_SEARCH_MADDS * speed**2
        if flags.space == "darts":
            affordable /= _SEPARABLE_SLOWNESS
        self.search_share = min(_SEARCH_SHARE, affordable / (self.shown * self.madds))

    def schedule(self, madds: float, separable: bool) -> Settings:
        """Return the epochs, learning rate and warm-up of a network's final training."""
        times_smaller = self.madds / madds
        in_equal_time = times_smaller / (_SEPARABLE_SLOWNESS if separable else 1)
        length = min(in_equal_time, max(_LONGER, times_smaller ** (1 / 3)), _LONGEST)
        epochs = self._epochs(length)
        return {
            "epochs": epochs,
            "learning_rate": recipe.learning_rate(epochs * self.images / self.batch_size),
            "warmup_epochs": math.ceil(epochs / _WARM_UP_PARTS),
        }

    def _epochs(self, length: float) -> int:
        steps_per_epoch = max(1, self.images // self.batch_size)
        return math.ceil(max(self.shown / self.images * length, FEWEST_STEPS / steps_per_epoch))

    def search_steps(self, final_epochs: int) -> float:
        """Return the steps of a network's short training, which is a share of its final one.

        The extra epochs of tiny networks do not count. Large networks gain most from the rest of
        their training, so if tiny ones had many more steps here, they would push those off a front.
        """
        epochs = min(final_epochs, self._epochs(_LONGER))
        return self.search_share * epochs * self.images / self.batch_size
