"""Train the CNN that a user might write by hand: six convolutions and a one-cycle schedule.

    python benchmarks/plain_cnn.py DATA.npz [--flip] [--epochs 15] [--width 16] [--seeds 0 1]

It prints the test accuracy and the seconds of each seed. The file holds x_train, y_train, x_test
and y_test. Its images are bytes, with the channels last or absent.
"""

import argparse
import json
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

BATCH, SHIFT = 64, 4


def block(C_in, C_out, pool=False):
    conv = nn.Conv2d(C_in, C_out, 3, padding=1, bias=False)
    return nn.Sequential(conv, *[nn.MaxPool2d(2)] * pool, nn.BatchNorm2d(C_out), nn.ReLU())


def network(channels, C, classes):
    return nn.Sequential(
        block(channels, C),
        block(C, 2 * C, pool=True),
        block(2 * C, 2 * C),
        block(2 * C, 4 * C, pool=True),
        block(4 * C, 4 * C, pool=True),
        block(4 * C, 4 * C),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(4 * C, classes),
    ).to(memory_format=torch.channels_last)


def images(array):
    return torch.tensor(array.reshape(*array.shape[:3], -1)).permute(0, 3, 1, 2) / 255


def accuracy(data, args):
    x, test, y = images(data["x_train"]), images(data["x_test"]), torch.tensor(data["y_train"])
    (height, width), mean, std = x.shape[2:], x.mean(), x.std()
    x, test = (F.pad(x, [SHIFT] * 4, "replicate") - mean) / std, (test - mean) / std
    net, steps = network(x.shape[1], args.width, int(y.max()) + 1), len(x) // BATCH
    sgd = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, nesterov=True, weight_decay=5e-4)
    rate = torch.optim.lr_scheduler.OneCycleLR(
        sgd, 0.1, args.epochs * steps, pct_start=0.25, cycle_momentum=False
    )
    for _ in range(args.epochs):
        for chosen in torch.randperm(len(x))[: steps * BATCH].view(steps, -1):
            corners = torch.randint(2 * SHIFT + 1, (BATCH, 2)).tolist()
            batch = torch.stack(
                [
                    x[n, :, r : r + height, c : c + width]
                    for n, (r, c) in zip(chosen.tolist(), corners, strict=True)
                ]
            )
            if args.flip:
                batch = torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, batch.flip(3), batch)
            sgd.zero_grad()
            F.cross_entropy(net(batch), y[chosen], label_smoothing=0.1).backward()
            sgd.step()
            rate.step()
    with torch.no_grad():
        predicted = torch.cat([net.eval()(batch) for batch in test.split(200)]).argmax(1)
    return 100 * float((predicted.numpy() == data["y_test"]).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="an .npz file")
    parser.add_argument(
        "--flip", action="store_true", help="flip training images left-right at random"
    )
    parser.add_argument("--epochs", type=int, default=15, help="the number of epochs (default: 15)")
    parser.add_argument(
        "--width", type=int, default=16, help="the first layer's channels (default: 16)"
    )
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[0, 1], help="the trainings' seeds (default: 0 1)"
    )
    args = parser.parse_args()
    for seed in args.seeds:
        torch.manual_seed(seed)
        start = time.time()
        print(
            json.dumps(
                {"top1": accuracy(np.load(args.data), args), "seconds": time.time() - start}
            ),
            flush=True,
        )
