"""Models as the hub really has them."""

import base64
import json
import shutil

import pytest
from tiny_models import tiny_model

from bragi import MetricGenerator, scan
from bragi.constraint.tokens import token_bytes


def assert_writes(g):
    assert scan(g.compose("rain", [3], particles=2)[0].text).syllables == [3]


@pytest.mark.parametrize("tokenizer_in", ["", "small"])
def test_a_subfolder(llama, tmp_path, tokenizer_in):
    llama.model.save_pretrained(tmp_path / "small")
    llama.tokenizer.save_pretrained(tmp_path / tokenizer_in)
    g = MetricGenerator.from_pretrained(tmp_path, subfolder="small")
    assert g.tokenizer.get_vocab() == llama.tokenizer.get_vocab()
    assert_writes(g)


@pytest.mark.parametrize("files", [["config.json"], ["config.json", "generation_config.json"], []])
def test_a_negative_padding_token(llama_folder, tmp_path, files):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    if files == ["config.json"]:
        (folder / "generation_config.json").unlink()
    for path in (folder / name for name in files):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"pad_token_id": -1}))
    g = MetricGenerator.from_pretrained(folder, **({} if files else {"pad_token_id": -1}))
    assert_writes(g)
    assert [scan(text).syllables for text in g(["So", "And so on and on"], form=[3])] == [[3], [3]]


def test_a_tekken_tokenizer_beside_mistral_common(merging_tokenizer, tmp_path):
    pytest.importorskip("mistral_common", "1.11.5")
    words = [piece for piece in token_bytes(merging_tokenizer) if len(piece) > 1]
    pieces = [bytes([byte]) for byte in range(256)] + words
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    config = {"pattern": r" ?\p{L}+| ?[^\s\p{L}]+\n*|\s+", "version": "v3", "num_vocab_tokens": len(vocab)}
    config |= {"default_vocab_size": len(vocab) + 100, "default_num_special_tokens": 100}
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    tiny_model("mistral", vocab_size=len(vocab) + 100).save_pretrained(tmp_path)
    assert_writes(MetricGenerator.from_pretrained(tmp_path))
