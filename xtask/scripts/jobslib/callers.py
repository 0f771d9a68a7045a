"""Ways to call a session: from other processes, from asyncio, and with tensors."""

from __future__ import annotations

import asyncio
import functools
import multiprocessing
from typing import Any

import numpy as np

from .harness import Array, Result, download, job, open_session
from .samples import CPU, MINILM


@functools.cache
def shared_session() -> Any:
    return open_session(download(MINILM, "onnx/model.onnx"))


def tokens_for(index: int) -> dict[str, Array]:
    ids = np.random.default_rng(index).integers(100, 1000, (1, 8 + index))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def embed(index: int) -> Array:
    return np.asarray(shared_session().run(None, tokens_for(index))[0][0, 0])


@job(is_light=True)
def fork_pool() -> Result:
    before = embed(0)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        children = pool.map_async(embed, range(8)).get(60)
    return {"vectors": np.array([before, *children, embed(1)])}


@job()
def dataloader_workers() -> Result:
    from torch.utils.data import DataLoader, Dataset

    class Embedded(Dataset[Array]):
        def __len__(self) -> int:
            return 8

        def __getitem__(self, index: int) -> Array:
            return embed(index)

    embed(0)
    loader = DataLoader(Embedded(), batch_size=2, num_workers=2, timeout=60, multiprocessing_context="fork")
    return {"vectors": np.concatenate([batch.numpy() for batch in loader])}


@job(is_light=True)
def asyncio_threads() -> Result:
    async def serve() -> list[Array]:
        return await asyncio.gather(*(asyncio.to_thread(embed, index) for index in range(8)))

    shared_session()
    return {"vectors": np.array(asyncio.run(serve()))}


@job(is_light=True)
def asyncio_run_async() -> Result:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # The least that `run_async` accepts.
    session = onnxruntime.InferenceSession(download(MINILM, "onnx/model.onnx"), options, providers=CPU)

    async def serve() -> Any:
        loop = asyncio.get_running_loop()
        done, feed = loop.create_future(), tokens_for(0)
        session.run_async(None, feed, lambda outputs, *_: loop.call_soon_threadsafe(done.set_result, outputs), None)
        outputs = await asyncio.wait_for(done, 60)
        # ONNX Runtime deadlocks if the session is freed while its thread still waits for the GIL to end the callback.
        await asyncio.sleep(0.5)
        return outputs

    return {"hidden": np.array(asyncio.run(serve())[0])}


@job()
def torch_dlpack() -> Result:
    import onnxruntime
    import torch

    feed = {name: onnxruntime.OrtValue.from_dlpack(torch.from_numpy(ids)) for name, ids in tokens_for(0).items()}
    (output,) = shared_session().run_with_ort_values(None, feed)
    return {"hidden": torch.from_dlpack(output).numpy().copy()}
