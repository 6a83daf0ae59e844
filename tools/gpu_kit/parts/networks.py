"""A transformer of MiniLM's size and a ResNet-50, with seeded weights, and ways to spoil them."""

import copy
import math

import numpy as np
import torch
from torch import nn


def _spoil(hidden, faults):
    if faults.mean_share:
        hidden = torch.lerp(hidden, hidden.mean(0, keepdim=True), faults.mean_share)
    if faults.leak_share:
        hidden = torch.lerp(hidden, hidden.roll(1, 0), faults.leak_share)
    return hidden


class _EncoderLayer(nn.Module):
    def __init__(self, width, head_count):
        super().__init__()
        self.head_count = head_count
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        # By default attention would be nearly even, and the layer add little to its input.
        for linear in (self.project, self.merge, self.feed[0], self.feed[2]):
            nn.init.normal_(linear.weight, std=linear.in_features**-0.5)

    def forward(self, hidden, bias):
        heads = self.project(hidden).unflatten(-1, (3, self.head_count, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        scores = query @ key.transpose(-1, -2) / math.sqrt(query.shape[-1]) + bias
        attended = (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)
        hidden = self.norms[0](hidden + self.merge(attended))
        return self.norms[1](hidden + self.feed(hidden))


class Transformer(nn.Module):
    def __init__(self, token_count, *, is_small):
        super().__init__()
        width, layer_count, head_count = (32, 2, 2) if is_small else (384, 6, 12)
        self.tokens, self.positions = nn.Embedding(token_count, width), nn.Embedding(512, width)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(_EncoderLayer(width, head_count) for _ in range(layer_count))

    def forward(self, faults, input_ids, attention_mask):
        hidden = self.norm(self.tokens(input_ids) + self.positions.weight[: input_ids.shape[1]])
        is_hidden = (attention_mask == 0) & (not faults.ignores_mask)
        bias = is_hidden[:, None, None].to(hidden.dtype) * -1e4
        for index, layer in enumerate(self.layers):
            if index == len(self.layers) // 2:
                hidden = _spoil(hidden, faults)
            hidden = layer(hidden, bias)
        return {"last_hidden_state": hidden}


def _convolution(inward, outward, size, stride=1):
    return nn.Sequential(
        nn.Conv2d(inward, outward, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outward, momentum=1),
    )


class _Bottleneck(nn.Module):
    def __init__(self, inward, width, stride):
        super().__init__()
        self.branch = nn.Sequential(
            *(_convolution(inward, width, 1), nn.ReLU()),
            *(_convolution(width, width, 3, stride), nn.ReLU()),
            _convolution(width, 4 * width, 1),
        )
        # As in a trained one. At full strength, random branches would blow rounding up.
        nn.init.constant_(self.branch[-1][1].weight, 0.2)
        is_same = inward == 4 * width and stride == 1
        self.shortcut = nn.Identity() if is_same else _convolution(inward, 4 * width, 1, stride)

    def forward(self, hidden):
        return (self.shortcut(hidden) + self.branch(hidden)).relu()


class ResNet(nn.Module):
    def __init__(self, *, is_small):
        super().__init__()
        width, depths = (4, (1, 1)) if is_small else (64, (3, 4, 6, 3))
        self.side = 32 if is_small else 224
        self.stem = nn.Sequential(_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks, inward = nn.ModuleList(), width
        for stage, depth in enumerate(depths):
            for index in range(depth):
                stride = 2 if stage and not index else 1
                self.blocks.append(_Bottleneck(inward, width << stage, stride))
                inward = 4 * width << stage
        self.head = nn.Linear(inward, 1000)

    def calibrate(self, faults):
        """One run in training mode gives each normalisation the statistics of its input."""
        self.train()(faults, torch.randn(8, 3, self.side, self.side).to(self.head.weight))

    def forward(self, faults, pixels):
        hidden = self.stem(pixels)
        for index, block in enumerate(self.blocks):
            if index == len(self.blocks) // 2:
                hidden = _spoil(hidden, faults)
            hidden = block(hidden)
        logits = self.head(hidden.mean((2, 3)))
        return {"logits": logits, "label": logits.argmax(1)}


def in_precision(network, precision):
    """A function from faults and arrays to arrays, whose floats are FP32 in any precision."""
    dtype = torch.float16 if precision == "FP16" else torch.float32
    network, device = copy.deepcopy(network).to(dtype).eval(), next(network.parameters()).device

    def converted(tensor, dtype):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def compute(faults, inputs):
        torch.backends.cuda.matmul.allow_tf32 = precision == "TF32"
        torch.backends.cudnn.allow_tf32 = precision == "TF32"
        tensors = {name: torch.from_numpy(np.array(x)).to(device) for name, x in inputs.items()}
        outputs = network(faults, **{name: converted(x, dtype) for name, x in tensors.items()})
        return {name: converted(x, torch.float32).cpu().numpy() for name, x in outputs.items()}

    return compute
