"""Models from PyTorch's exporters."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Result, fixture, job, open_session
from .samples import SMOLLM


def export_twice(dynamo: bool) -> Result:
    """A notebook's loop: the old session must keep the old weights when their file is written again."""
    import torch

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Embedding(1000, 256), torch.nn.Linear(256, 256), torch.nn.LayerNorm(256))
    ids = torch.arange(0, 1000, 125)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(net.eval(), (ids,), path, input_names=["ids"], dynamo=dynamo)
        old = open_session(path)
        (before,) = old.run(None, {"ids": ids.numpy()})
        (net(ids) - 1).abs().sum().backward()
        torch.optim.Adam(net.parameters(), 0.1).step()
        torch.onnx.export(net.eval(), (ids,), path, input_names=["ids"], dynamo=dynamo)
        (new,) = open_session(path).run(None, {"ids": ids.numpy()})
        (after,) = old.run(None, {"ids": ids.numpy()})
    return {"old": before, "new": new, "the old session is unchanged": np.array_equal(before, after)}


@job()
def export_again() -> Result:
    return export_twice(dynamo=True)


@job()
def export_again_one_file() -> Result:
    return export_twice(dynamo=False)


@fixture
def dynamo_exports(folder: Path) -> None:
    import torch
    from transformers import AutoModel, AutoModelForCausalLM

    class First(torch.nn.Module):
        def __init__(self, inner: Any, **fixed: Any) -> None:
            super().__init__()
            self.inner, self.fixed = inner, fixed

        def forward(self, data: Any, mask: Any = None) -> Any:
            return self.inner(data, **self.fixed, **({} if mask is None else {"attention_mask": mask}))[0]

    text = (torch.randint(100, 1000, (2, 9)), torch.ones(2, 9, dtype=torch.int64))
    free_text = ({0: "batch", 1: "length"},) * 2
    bert = First(AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"))
    torch.onnx.export(bert.eval(), text, folder / "bert.onnx", dynamic_shapes=free_text)
    llama = First(AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32), use_cache=False)
    torch.onnx.export(llama.eval(), text, folder / "llama.onnx", dynamic_shapes=free_text)
    dino, pictures = First(AutoModel.from_pretrained("facebook/dinov2-small")), (torch.rand(2, 3, 224, 252),)
    torch.onnx.export(dino.eval(), pictures, folder / "dino.onnx", dynamic_shapes=({0: "batch", 2: "h", 3: "w"},))


def run_on_text(file: str) -> Result:
    session, rng, result = open_session(dynamo_exports() / file), np.random.default_rng(0), {}
    for shape in [(1, 1), (1, 17), (3, 40), (2, 96)]:
        mask = np.ones(shape, np.int64)
        mask[1:, -5:] = 0
        (output,) = session.run(None, {"data": rng.integers(100, 1000, shape), "mask": mask})
        result[str(shape)] = output[..., :1000]
    return result


@job()
def dynamo_bert() -> Result:
    return run_on_text("bert.onnx")


@job()
def dynamo_llama() -> Result:
    return run_on_text("llama.onnx")


@job()
def dynamo_dino() -> Result:
    session, rng = open_session(dynamo_exports() / "dino.onnx"), np.random.default_rng(0)
    shapes = [(1, 3, 224, 224), (2, 3, 140, 280), (1, 3, 230, 101)]
    return {str(shape): session.run(None, {"data": rng.random(shape, np.float32)})[0] for shape in shapes}
