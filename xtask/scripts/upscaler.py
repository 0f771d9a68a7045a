#!/usr/bin/env python3
"""Train the README's upscaler, draw its sample picture, and score it against bicubic.

    upscaler.py train assets/upscaler.onnx    about five minutes on one core
    upscaler.py score assets/upscaler.onnx    PSNR on pictures that training never saw
    upscaler.py draw assets/upscaler.onnx     writes lighthouse.png and comparison.png beside it

The network triples the size of an RGB picture: convolutions at the small size predict what to add
to each of a pixel's nine copies, and DepthToSpace spreads those out. It learns from seeded drawings
and from three photographs that come with scikit-image. Needs requirements-export.txt.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from skimage import data
from torch.nn import functional

from zoolib.built import Net
from zoolib.layout import session

SCALE = 3
WIDTHS = (3, 32, 32, 32, 32, 3 * SCALE**2)  # channels into and out of the 3 x 3 convolutions
PATCH, BATCH, STEPS = 32, 8, 7000  # PATCH is the side of a small picture
TRAINING_PHOTOS = ("coffee", "rocket", "camera")  # CC0, public domain, CC0
HELD_OUT_PHOTOS = ("astronaut", "chelsea")
OVERSAMPLE = 3  # drawings are made this much larger and shrunk, which smooths their edges

# ---- Pictures ----


def photo(name: str) -> Image.Image:
    return Image.fromarray(getattr(data, name)()).convert("RGB")


def drawing(seed: int, side: int = 288) -> Image.Image:
    """Overlapping shapes, lines and words of all sizes, unevenly lit."""
    rng, large = np.random.default_rng(seed), side * OVERSAMPLE

    def colour() -> tuple[int, ...]:
        return tuple(np.clip(rng.uniform(-20, 275) + rng.normal(0, 55, 3), 0, 255).astype(int).tolist())

    picture = Image.new("RGB", (large, large), colour())
    pen = ImageDraw.Draw(picture)
    for radius in np.sort(np.exp(rng.uniform(math.log(12), math.log(large / 2), rng.integers(40, 160))))[::-1]:
        x, y = rng.uniform(0, large, 2)
        points = (rng.uniform(-radius, radius, (4, 2)) + np.array([x, y])).ravel().tolist()
        box = (x - radius, y - radius * rng.uniform(0.3, 1), x + radius, y + radius * rng.uniform(0.3, 1))
        match rng.integers(6):
            case 0:
                pen.ellipse(box, colour())
            case 1:
                pen.rectangle(box, colour())
            case 2:
                pen.polygon(points, colour())
            case 3:
                pen.line(points, colour(), int(rng.integers(3, 16)))
            case 4:
                pen.ellipse(box, outline=colour(), width=int(rng.integers(3, 16)))
            case _:
                word = "".join(map(chr, rng.integers(48, 123, 6)))
                pen.text((x, y), word, colour(), ImageFont.load_default(rng.uniform(60, 220)), anchor="mm")
    light = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((side, side), Image.Resampling.BICUBIC)
    picture = Image.blend(picture.resize((side, side), Image.Resampling.LANCZOS), light, rng.uniform(0, 0.35))
    return picture.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 2))) if seed % 8 == 7 else picture


def lighthouse() -> Image.Image:
    """The sample picture, at the size that upscaling it should give."""
    dusk = np.linspace((24, 38, 96), (255, 176, 110), 1080).astype(np.uint8)
    picture = Image.fromarray(np.repeat(dusk[:, None], 1440, axis=1))
    pen = ImageDraw.Draw(picture)
    pen.ellipse((170, 620, 490, 940), (255, 232, 160))
    pen.polygon([(1080, 265), (0, 380), (0, 560)], (246, 226, 176))
    pen.polygon([(1080, 265), (1440, 150), (1440, 270)], (246, 226, 176))
    pen.rectangle((0, 810, 1440, 1080), (18, 62, 108))
    for row, y in enumerate(range(850, 1080, 62)):
        pen.line([(x, y + 11 * math.sin(x / 30 + 2 * row)) for x in range(0, 1441, 4)], (140, 198, 226), 8, "curve")
    pen.polygon([(740, 1080), (880, 870), (1000, 830), (1210, 840), (1340, 920), (1440, 1080)], (38, 36, 48))
    for band, top in enumerate(range(330, 860, 106)):
        upper, lower = 58 + 11 * band, 69 + 11 * band
        corners = [(1080 - upper, top), (1080 + upper, top), (1080 + lower, top + 106), (1080 - lower, top + 106)]
        pen.polygon(corners, (206, 44, 44) if band % 2 else (250, 248, 242))
    pen.rounded_rectangle((1054, 780, 1106, 860), 26, (38, 36, 48), corners=(True, True, False, False))
    pen.rectangle((1032, 215, 1128, 315), (255, 240, 130), (38, 36, 48), 10)
    pen.rectangle((996, 310, 1164, 334), (38, 36, 48))
    pen.polygon([(1008, 220), (1080, 140), (1152, 220)], (206, 44, 44))
    pen.polygon([(520, 790), (740, 790), (700, 836), (556, 836)], (60, 34, 30))
    pen.polygon([(626, 590), (626, 776), (532, 776)], (250, 248, 242))
    pen.polygon([(642, 630), (642, 776), (722, 776)], (206, 44, 44))
    pen.text((80, 50), "ferrule", (255, 255, 255), ImageFont.load_default(220))
    return picture.resize((480, 360), Image.Resampling.LANCZOS)


def shrink(picture: Image.Image) -> tuple[Image.Image, Image.Image]:
    """A small version of the picture, and the picture cut to exactly SCALE times its size."""
    width, height = picture.width // SCALE, picture.height // SCALE
    large = picture.crop((0, 0, width * SCALE, height * SCALE))
    return large.resize((width, height), Image.Resampling.BICUBIC), large


def planes(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture, np.float32).transpose(2, 0, 1) / np.float32(255)


# ---- The network ----


class Upscaler(torch.nn.Module):
    """Kernels are stored as matrices, which is what the Muon optimiser works on."""

    def __init__(self) -> None:
        super().__init__()
        shapes = list(zip(WIDTHS[1:], WIDTHS[:-1], strict=True))
        kernels = [torch.randn(out, 9 * into) * math.sqrt(2 / (9 * into)) for out, into in shapes]
        kernels[-1] *= 0.02
        self.kernels = torch.nn.ParameterList(kernels)
        self.biases = torch.nn.ParameterList(torch.zeros(out) for out, _ in shapes)
        # Mid-grey starts at the bend of the first Relu, so that half of those units respond to any edge.
        self.biases[0].data = -0.5 * kernels[0].sum(1)

    def layers(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [
            (kernel.view(len(bias), -1, 3, 3), bias) for kernel, bias in zip(self.kernels, self.biases, strict=True)
        ]

    def forward(self, small: torch.Tensor) -> torch.Tensor:
        """The large picture, with each SCALE x SCALE block still in the channels."""
        x = small
        for index, (kernel, bias) in enumerate(self.layers()):
            x = functional.conv2d(x.relu() if index else x, kernel, bias, padding=1)
        return x + small.repeat_interleave(SCALE**2, dim=1)


def to_onnx(trained: Upscaler) -> onnx.ModelProto:
    net, x = Net(), "image"
    for index, (kernel, bias) in enumerate(trained.layers()):
        x = net.add("Relu", f"relu{index}", x) if index else x
        x = net.conv(f"conv{index + 1}", x, kernel.detach().numpy(), bias.detach().numpy())
    copies = net.conv("copies", "image", np.eye(3, dtype=np.float32).repeat(SCALE**2, axis=0)[..., None, None])
    x = net.add("Clip", "clipped", net.add("Add", "blocks", x, copies), np.zeros((), "f4"), np.ones((), "f4"))
    net.add("DepthToSpace", "upscaled", x, blocksize=SCALE, mode="CRD")
    return net.model(["batch", 3, "height", "width"], ["batch", 3, "large_height", "large_width"])


# ---- Commands ----


def batch(pairs: list[tuple[torch.Tensor, torch.Tensor]], rng: np.random.Generator) -> list[torch.Tensor]:
    """Random patches of small pictures with their targets, the colours shuffled."""
    smalls, targets = [], []
    for index in rng.integers(len(pairs), size=BATCH):
        small, target = pairs[index]
        top, left = (rng.integers(side - PATCH + 1) for side in small.shape[1:])
        window = (torch.from_numpy(rng.permutation(3)), ..., slice(top, top + PATCH), slice(left, left + PATCH))
        smalls.append(small[window])
        targets.append(target[window].flatten(0, 1))
    return [torch.stack(patches).contiguous(memory_format=torch.channels_last) for patches in (smalls, targets)]


def train(path: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    pictures = [drawing(seed) for seed in range(160)]
    pictures += [photo(name).transpose(turn) for name in TRAINING_PHOTOS for turn in Image.Transpose] * 3
    pairs = []
    for small, large in map(shrink, pictures):
        blocks = functional.pixel_unshuffle(torch.from_numpy(planes(large)), SCALE)
        pairs.append((torch.from_numpy(planes(small)), blocks.unflatten(0, (3, -1))))

    net, rng = Upscaler(), np.random.default_rng(0)
    optimisers = [torch.optim.Muon(net.kernels, lr=8e-3, weight_decay=0.01), torch.optim.Adam(net.biases, lr=1e-3)]
    schedules = [torch.optim.lr_scheduler.LambdaLR(o, lambda n: min(n / 100, 1 - n / STEPS)) for o in optimisers]
    for step in range(STEPS):
        inputs, targets = batch(pairs, rng)
        loss = functional.smooth_l1_loss(net(inputs), targets, beta=0.02)
        net.zero_grad()
        loss.backward()
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            schedule.step()
        if step % 250 == 0:
            print(f"step {step} of {STEPS}: loss {loss.item():.4f}", flush=True)
    onnx.save(to_onnx(net), path)


def score(path: Path) -> None:
    def psnr(result: np.ndarray, truth: Image.Image) -> float:
        return -10 * math.log10(np.mean((np.round(result * 255) / 255 - planes(truth)) ** 2))

    model = session(path)
    groups = {name: [photo(name)] for name in HELD_OUT_PHOTOS}
    groups |= {"lighthouse": [lighthouse()], "10 drawings": [drawing(seed) for seed in range(1000, 1010)]}
    for name, pictures in groups.items():
        pairs = list(map(shrink, pictures))
        bicubic = [psnr(planes(small.resize(large.size, Image.Resampling.BICUBIC)), large) for small, large in pairs]
        ours = [psnr(model.run(None, {"image": planes(small)[None]})[0][0], large) for small, large in pairs]
        print(f"{name:12} bicubic {np.mean(bicubic):.1f} dB, upscaler {np.mean(ours):.1f} dB")


def draw(path: Path) -> None:
    small, large = shrink(lighthouse())
    small.save(path.with_name("lighthouse.png"), optimize=True)
    upscaled = session(path).run(None, {"image": planes(small)[None]})[0][0].transpose(1, 2, 0)
    bicubic = np.asarray(small.resize(large.size, Image.Resampling.BICUBIC))
    pair = np.hstack([bicubic, np.full((large.height, 8, 3), 255), np.round(upscaled * 255)])
    Image.fromarray(pair.astype(np.uint8)).save(path.with_name("comparison.png"), optimize=True)


def main() -> None:
    commands = {"train": train, "score": score, "draw": draw}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("path", type=Path, metavar="MODEL")
    args = parser.parse_args()
    commands[args.command](args.path)


if __name__ == "__main__":
    main()
