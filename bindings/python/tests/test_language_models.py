"""Language models, on a Llama with seeded weights whose tokens are bytes."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import ferrule


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 64}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": 256, **sizes}))
    shapes = {"model.embed_tokens": (257, 32), "lm_head": (257, 32), "model.norm": (32,)}
    shapes |= {f"model.layers.0.self_attn.{name}_proj": (32, 32) for name in "qkvo"}
    shapes |= {f"model.layers.0.mlp.{name}_proj": (32, 32) for name in ("gate", "up", "down")}
    shapes |= {f"model.layers.0.{name}_layernorm": (32,) for name in ("input", "post_attention")}
    rng = np.random.default_rng(0)
    weights = {f"{name}.weight": rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    return tmp_path


def tokens(generation: ferrule.Generation) -> list[int]:
    list(generation)
    return generation.tokens


def test_every_form_of_a_prompt_gives_the_same_text(folder: Path, device: str) -> None:
    model = ferrule.LanguageModel(folder, device=device)
    generation = model.generate("hi", max_tokens=8)
    assert "".join(generation) == model.decode(generation.tokens)
    assert (len(generation.tokens), generation.finish) == (8, "length")
    assert tokens(model.generate([{"role": "user", "content": "hi"}], max_tokens=8)) == generation.tokens
    assert tokens(model.generate("user:hi;", raw=True, max_tokens=8)) == generation.tokens
    assert tokens(model.generate(model.encode("user:hi;"), max_tokens=8)) == generation.tokens
    assert model.logits(model.encode("user:hi;"))[-1].argmax() == generation.tokens[0]


def test_threads_and_abandoned_texts_change_no_answer(folder: Path) -> None:
    model = ferrule.LanguageModel(folder, device="cpu")

    def answer(seed: int) -> list[int]:
        return tokens(model.generate("hi", max_tokens=12, temperature=1.0, seed=seed))

    alone = [answer(seed) for seed in range(4)]
    next(model.generate("something else"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(4))) == alone
    assert alone[0] != alone[1]


def test_a_schema_is_obeyed(folder: Path) -> None:
    model = ferrule.LanguageModel(folder, device="cpu")
    assert json.loads("".join(model.generate("hi", schema={"enum": ["yes", "no"]}))) in ("yes", "no")


def test_errors_name_their_cause(folder: Path) -> None:
    model = ferrule.LanguageModel(folder, device="cpu", context=16)
    with pytest.raises(ferrule.InputError, match="context is full"):
        model.generate("a prompt that is too long")
    with pytest.raises(ferrule.InputError, match="top-p"):
        model.generate("hi", top_p=2)
    with pytest.raises(ferrule.ModelError, match="missing"):
        ferrule.LanguageModel(folder / "missing.gguf", device="cpu")
