"""Whatever the model, the engine that is chosen gives the logits of the model's own pass."""

import peft
import pytest
import torch
from conftest import DEVICE
from test_engines import assert_chosen_engine_is_right
from tiny_models import tiny_model
from transformers import CONFIG_MAPPING

from bragi import MetricGenerator, scan
from bragi.engines import protocol
from bragi.engines.cached import CachedEngine
from bragi.engines.choice import open_engine
from bragi.engines.families import FAMILIES, Trait
from bragi.engines.replay import ReplayEngine
from bragi.engines.rereading import RereadingEngine
from bragi.engines.shared import SharedEngine
from bragi.transformer import DecoderOnlyTransformer

pytestmark = pytest.mark.filterwarnings("ignore")
# These are made from a config of several parts, of which they keep one.
WHOLES = {"emu3_text_model": "emu3", "mllama_text_model": "mllama"}


@torch.no_grad()
def assert_right(model, kind, prompt=(3, 4, 5)):
    spread = model.to(DEVICE)(input_ids=torch.tensor([prompt], device=DEVICE), use_cache=False).logits.std().item()
    assert_chosen_engine_is_right(model, kind, prompt, atol=1e-3 * spread)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "bragi"])
def test_every_listed_family(family):
    if (name := WHOLES.get(family, family)) not in CONFIG_MAPPING:
        pytest.skip("not in this release of transformers")
    model = tiny_model(name)
    assert model.config.model_type == family
    if Trait.PLAIN_ATTENTION not in FAMILIES[family]:
        return assert_right(model, CachedEngine)
    if getattr(model.config, "sliding_window", None):
        assert_right(model, CachedEngine | SharedEngine)
        model = tiny_model(name, sliding_window=None)
    assert_right(model, SharedEngine | ReplayEngine)


def test_the_small_transformer():
    assert_right(DecoderOnlyTransformer(64, 32, 32, 2, 2).eval().as_causal_lm(), CachedEngine)


@pytest.mark.parametrize("family", ["recurrent_gemma", "rwkv", "roberta", "minimax", "openai-gpt"])
def test_families_whose_cache_is_not_trusted(family):
    assert_right(tiny_model(family), RereadingEngine)


@pytest.mark.parametrize("boundary", [2, 3, 5, 6, 9])
def test_across_the_longrope_boundary(boundary):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    sizes = {"original_max_position_embeddings": boundary, "max_position_embeddings": 64, "sliding_window": None}
    assert_right(tiny_model("phi3", rope_parameters=rope, **sizes), CachedEngine)


LORA = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
IA3 = {"target_modules": ["k_proj", "down_proj"], "feedforward_modules": ["down_proj"], "init_ia3_weights": False}
ADAPTERS = {
    "LoRA": (peft.LoraConfig, LORA, SharedEngine),
    "IA3": (peft.IA3Config, IA3, SharedEngine),
    "activated LoRA": (peft.LoraConfig, LORA | {"alora_invocation_tokens": [5, 7]}, RereadingEngine),
    "prompt tuning": (peft.PromptTuningConfig, {"num_virtual_tokens": 3}, RereadingEngine),
    "prefix tuning": (peft.PrefixTuningConfig, {"num_virtual_tokens": 3}, RereadingEngine),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_adapters(adapter):
    config, settings, kind = ADAPTERS[adapter]
    assert_right(peft.get_peft_model(tiny_model("llama"), config(task_type="CAUSAL_LM", **settings)).eval(), kind)


@pytest.mark.parametrize("family", ["bart", "bamba", "prefix tuning"])
def test_a_poem(family, merging_tokenizer):
    model = tiny_model("llama" if family in ADAPTERS else family, vocab_size=len(merging_tokenizer))
    if family in ADAPTERS:
        model = peft.get_peft_model(model, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    (poem,) = MetricGenerator(model, merging_tokenizer).compose("rain", [2], prompt="Rain\n", particles=2)
    assert scan(poem.text).syllables == [2]


def test_recurrent_state_is_counted(monkeypatch):
    monkeypatch.setattr(protocol, "memory_to_use", lambda device: 10**8)
    state = 4 * 32 * 1024 * 4  # layers, channels, state size, float32
    with open_engine(tiny_model("mamba", state_size=1024), [3] * 5, room=100, rows=1) as engine:
        assert 10**8 / 3 < engine.most_rows * state <= 10**8 / 2
