"""A user's plug-in, written against release 0.1.0. It uses only documented names."""

import torch
from torch import nn

from fsl_models.backbones.base import Backbone
from fsl_models.heads.base import Head
from fsl_models.tensors import class_means


class WeightedDistanceHead(Head):
    """Scores the squared distance to each class mean, with a learned weight for each channel."""

    def __init__(self, channels, options):
        super().__init__(channels, options)
        self.channel_weights = nn.Parameter(torch.ones(channels, 1, 1))

    def as_support(self, maps):
        return (maps.float() * self.channel_weights).flatten(1)

    def as_query(self, maps):
        # Differs from as_support, so that predictions change if this override is not called.
        return 0.9 * self.as_support(maps)

    def adapt(self, support, labels, way):
        return [class_means(support, labels, way)]

    def similarity(self, task, queries):
        return -(queries[:, None] - task[0]).square().mean(2)

    def penalty(self, task):
        # Far above any cross-entropy, so that train_loss shows whether this override was called.
        return 1000.0

    def diagnostics(self, task):
        return super().diagnostics(task) | {"class_count": float(len(task[0]))}


class TwoBlocks(Backbone):
    def __init__(self, *, channels, width):
        blocks = [
            nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
            for inputs in (channels, width)
        ]
        super().__init__(blocks, widths=[width, width])
