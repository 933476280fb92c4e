"""Tokenizers and small models that the tests share."""

import io
import os
import shutil
import zlib

import numpy as np
import pytest
import sentencepiece
import torch
from hypothesis import HealthCheck, settings
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, LlamaTokenizer, PreTrainedTokenizerFast
from wordfreq import top_n_list

from bragi import MetricGenerator

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def need(program):
    """The path of a program. Without it the test skips, except in CI."""
    if path := shutil.which(program):
        return path
    (pytest.fail if os.environ.get("BRAGI_CI") else pytest.skip)(f"{program} is not installed")


def tiny_llama(tokenizer, seed=0, **more):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id}
    # The head is wider than the tokenizer, as in many real models.
    head = {"vocab_size": len(tokenizer) + 7, "initializer_range": 0.3}
    return LlamaForCausalLM(LlamaConfig(**sizes | ids | head | more))


@pytest.fixture(autouse=True)
def quick_critic(request, monkeypatch):
    """Tiny models write nonsense, so `compose` gets a critic that is as arbitrary, and costs nothing."""

    def judge(pairs):
        return np.array([0.5 + zlib.crc32(line.encode()) % 50 / 100 for _, line in pairs])

    if not request.node.get_closest_marker("real_critic"):
        monkeypatch.setattr("bragi.composing.default_critic", lambda device: judge)


@pytest.fixture(scope="session")
def training_text():
    words = top_n_list("en", 3000)
    return [f"{' '.join(words[start : start + 6]).capitalize()}{',.!'[start % 3]}\n" for start in range(2990)]


@pytest.fixture(scope="session")
def sentencepiece_tokenizer(training_text, tmp_path_factory):
    """SentencePiece BPE with byte fallback, set up as LLaMA's is."""
    model, folder = io.BytesIO(), tmp_path_factory.mktemp("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(training_text),
        model_writer=model,
        vocab_size=1500,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return LlamaTokenizer.from_pretrained(folder, add_bos_token=True)


@pytest.fixture(scope="session")
def merging_tokenizer(training_text):
    """Byte-level BPE in which a mark and a newline are one token, as in Qwen's."""
    tokenizer = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(r"'\p{L}+| ?\p{L}+| ?[^\s\p{L}]+\n*|\n+|\s"), "isolated")
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([split, bytes_only]), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, special_tokens=["<end>", "<nl>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(training_text + ["so.\n\n"] * 500, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    return AutoTokenizer.from_pretrained("openai-community/gpt2")


@pytest.fixture(scope="session")
def llama(sentencepiece_tokenizer):
    return MetricGenerator(tiny_llama(sentencepiece_tokenizer), sentencepiece_tokenizer, DEVICE)


@pytest.fixture(scope="session")
def merging(merging_tokenizer):
    return MetricGenerator(tiny_llama(merging_tokenizer), merging_tokenizer, DEVICE)


@pytest.fixture(scope="session")
def gpt2():
    return MetricGenerator.from_pretrained("openai-community/gpt2")


@pytest.fixture(scope="session")
def smol():
    return MetricGenerator.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def llama_folder(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    llama.model.save_pretrained(folder)
    llama.tokenizer.save_pretrained(folder)
    return folder
