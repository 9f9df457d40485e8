"""Small models that between them hold every structure that the quantizer must handle."""

import timm
import torch
import torch.nn.functional as F
from torch import nn

from qtf_calibration.calibration import Options, calibrate
from qtf_calibration.model import QuantizedModel
from qtf_calibration.objective import Batch, Objective, judge
from qtf_calibration.signature import Call


def unit(inputs, outputs, kernel=3, **options):
    norm = nn.BatchNorm2d(outputs)
    for tensor, low in ((norm.running_mean, -1), (norm.running_var, 0.2), (norm.weight, 0.3), (norm.bias, -0.5)):
        tensor.data.uniform_(low, 1.5)
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options), norm)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.a, self.b, self.last = unit(3, 16), unit(16, 16), unit(16, 16), unit(16, 16, 1)
        self.fc = nn.Linear(16, 10)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu_(), 2)
        y = self.b(self.a(x).relu_())
        y += x
        return self.fc(F.adaptive_avg_pool2d(self.last(y.relu_()).relu(), 1).flatten(1))


class Concat(nn.Module):
    """Its branches' ranges differ a hundredfold."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet, self.mix = unit(3, 8), unit(3, 8), nn.Conv2d(16, 8, 3, padding=1)
        self.loud[1].weight.data *= 100
        self.loud[1].bias.data *= 100
        self.mix.weight.data[:, :8] /= 100

    def forward(self, x):
        return self.mix(torch.cat([self.loud(x).relu(), self.quiet(x).relu()], dim=1))


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = nn.Sequential(nn.Conv1d(3, 8, 4, padding="same"), nn.SiLU(), nn.ConvTranspose1d(8, 4, 3, 2))
        self.plane = nn.Sequential(
            nn.Conv2d(3, 8, (3, 1), stride=(2, 1), dilation=2),
            nn.ReLU(),
            nn.Conv2d(8, 8, 3, padding=1, groups=8, padding_mode="reflect"),
            nn.GELU(),
            nn.Conv2d(8, 12, 1, groups=2),
            nn.ReLU(),
            nn.ConvTranspose2d(12, 6, 3, 2, 1, output_padding=1, groups=3),
            nn.BatchNorm2d(6),
            nn.AvgPool2d(2),
            nn.ConvTranspose2d(6, 4, 2, 2),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.Conv2d(4, 1, 1),
        )
        self.volume = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 4, 2))

    def forward(self, x):
        return {"line": self.line(x.flatten(2)), "rest": (self.plane(x), self.volume(x[:, None]))}


class Shared(nn.Module):
    """One module run twice, a tied weight used as a matrix, and a LayerNorm with two kinds of reader."""

    def __init__(self):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        first = self.norm(x)
        second = self.inner(self.norm(self.inner(first) + first))
        return second @ self.inner.weight


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        self.cross = nn.MultiheadAttention(32, 2, batch_first=True)

    def forward(self, x):
        x = self.layer(x)
        return self.cross(x[:, :3], x, x)


def vit():
    """With outlier channels, as trained ones have."""
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=64, depth=2, num_heads=2)
    for block in model.blocks:
        for norm, reader in ((block.norm1, block.attn.qkv), (block.norm2, block.mlp.fc1)):
            reader.weight.data *= 5
            norm.weight.data[[3, 40]] *= 30
            reader.weight.data[:, [3, 40]] /= 30
    return model


def swin():
    """Its windows do not divide the image, so it pads after a LayerNorm."""
    options = {"img_size": 40, "window_size": 4, "embed_dim": 32, "depths": (2, 1), "num_heads": (2, 4)}
    return timm.create_model("swin_tiny_patch4_window7_224", **options)


MODELS = {
    "residual": (Residual, (3, 16, 16)),
    "concat": (Concat, (3, 8, 8)),
    "convolutions": (Convolutions, (3, 12, 12)),
    "shared": (Shared, (5, 16)),
    "encoder": (Encoder, (6, 32)),
    "vit": (vit, (3, 32, 32)),
    "swin": (swin, (3, 40, 40)),
}


def build(name):
    torch.manual_seed(0)
    return MODELS[name][0]().eval()


def batches(name, count=8, size=4, seed=1):
    samples = torch.randn(count * size, *MODELS[name][1], generator=torch.Generator().manual_seed(seed))
    return as_batches(samples, size)


def as_batches(samples, size):
    return [Batch(Call((part,), {})) for part in samples.split(size)]


def calibrated(name, bits=8, attention=False, **options):
    data = batches(name)
    model = QuantizedModel(build(name), data[0].call, bits=bits, attention=attention)
    calibrate(model, data, Objective(), Options(**{"float_budget": 0} | options))
    return model


def held_out_snr(model, name):
    return Objective().score(model, [judge(model, batch) for batch in batches(name, seed=2)]).snr


PLAIN = {"search": False, "outliers": False}


USER_FILE = """
import torch
from torch import nn
from neighbour import WIDTH

def build():
    return nn.Sequential(nn.Linear(8, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 4))

def batches():
    for seed in range(6):
        x = torch.randn(8, 8, generator=torch.Generator().manual_seed(seed))
        yield x, x[:, :4].argmax(1)

def loss(logits, labels):
    return nn.functional.cross_entropy(logits, labels)

def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean()
"""
