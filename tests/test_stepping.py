"""Both steppers give the logits of a full pass. With a GPU, that is through CUDA graphs."""

import copy
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import DEVICE
from transformers import AutoConfig, AutoModelForCausalLM

from bragi import MetricGenerator, scan
from bragi.decoding import replay
from bragi.decoding.replay import ReplayStepper, replay_key, stepping
from bragi.decoding.stepper import Stepper
from bragi.decoding.twin import _PLAIN_ATTENTION, has_plain_attention

ATOL = 3e-4 if DEVICE == "cuda" else 2e-4
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def small_model(family, **more):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "vocab_size": 64,
    }
    grouped = (
        {} if family in ("gpt2", "gpt_neox", "opt", "bloom", "mamba") else {"num_key_value_heads": 2, "head_dim": 8}
    )
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}
    sizes = {name: size for name, size in sizes.items() if (name, family) != ("intermediate_size", "mamba")}
    return (
        AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | grouped | ids | more)).to(DEVICE).eval()
    )


def replaying(model, prompt, room, compile=False):
    return ReplayStepper(model, prompt, room, replay_key(model), compile=compile)


@torch.no_grad()
def assert_steps_as_a_full_pass(model, stepper, prompt, atol=ATOL):
    def full_pass(rows):
        return model(torch.tensor(rows, device=DEVICE)).logits[:, -1].float()

    draw = random.Random(0)
    for _ in range(2):
        rows = [prompt] * 5
        torch.testing.assert_close(stepper.start(5), full_pass([prompt]), atol=atol, rtol=0)
        for size in (5, 5, 3, 4, 4, 1):
            sources, tokens = draw.choices(range(len(rows)), k=size), draw.choices(range(3, 64), k=size)
            rows = [[*rows[source], token] for source, token in zip(sources, tokens)]
            torch.testing.assert_close(stepper.step(sources, tokens), full_pass(rows), atol=atol, rtol=0)


@pytest.mark.parametrize("kind", [Stepper, replaying])
@pytest.mark.parametrize("family", _PLAIN_ATTENTION)
def test_plain_families(family, kind):
    model = small_model(family, **({"sliding_window": None} if family == "mistral" else {}))
    prompt = random.Random(0).choices(range(3, 64), k=125)  # so that a batch of 128 is outgrown
    assert has_plain_attention(model) and replay_key(model)
    assert_steps_as_a_full_pass(model, kind(model, prompt, 2), prompt)


@pytest.mark.parametrize(
    ("family", "more"),
    [("mistral", {"sliding_window": 4}), ("gemma2", {"sliding_window": 4}), ("bloom", {}), ("mamba", {})],
)
def test_other_families(family, more):
    model = small_model(family, **more)
    assert not has_plain_attention(model) and not replay_key(model)
    assert_steps_as_a_full_pass(model, Stepper(model, [3, 4, 5], 2), [3, 4, 5])


@pytest.mark.parametrize("kind", [Stepper, replaying])
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, ATOL), (torch.bfloat16, 0.03), (torch.float16, 0.005)])
def test_wide_layers_in_each_precision(kind, dtype, atol):
    model = small_model("llama", hidden_size=512, intermediate_size=512, initializer_range=0.02).to(dtype)
    assert_steps_as_a_full_pass(model, kind(model, [3, 4, 5], 2), [3, 4, 5], atol)


def test_a_window_shorter_than_the_batch():
    model = small_model("gpt2", n_positions=9, num_key_value_heads=1)  # which GPT-2 ignores
    assert_steps_as_a_full_pass(model, replaying(model, [3, 4, 5], 6), [3, 4, 5])


def test_a_compiled_step():
    model = small_model("llama")
    with torch.compiler.set_stance(force_backend=None if DEVICE == "cuda" else "aot_eager"):
        assert_steps_as_a_full_pass(model, replaying(model, [3, 4, 5], 2, compile=True), [3, 4, 5])


def test_a_model_that_its_owner_compiled():
    model = small_model("llama")
    model.model.compile(backend="eager")
    assert_steps_as_a_full_pass(model, Stepper(model, [3, 4, 5]), [3, 4, 5])


def test_a_kept_batch_follows_the_model_and_goes_with_it():
    model = small_model("llama")
    model.get_compiled_call(None)  # as `generate` does with a static cache

    def batch_used():
        assert_steps_as_a_full_pass(model, stepper := replaying(model, [3, 4, 5], 2), [3, 4, 5])
        stepper.close()
        return replay._SHELVES[model][-1][2]

    first = batch_used()
    first.cache.data.fill_(torch.nan)
    model.lm_head.weight.data.mul_(2)
    assert batch_used() is first
    model.lm_head.weight.data = -model.lm_head.weight.data
    assert (last := weakref.ref(batch_used()))() is not first
    model.double().float()
    assert last() is None
    last, model = weakref.ref(batch_used()), None
    gc.collect()
    assert last() is None


def test_an_opening_is_read_with_the_prompt():
    model, opening = small_model("qwen3"), random.Random(0).choices(range(3, 64), k=70)
    replayed, plain = ReplayStepper(model, [3], 2, replay_key(model), opening), Stepper(model, [3], 2, opening[:63])
    torch.testing.assert_close(replayed.start(2), plain.start(2), atol=ATOL, rtol=0)
    torch.testing.assert_close(replayed.step([0, 1], [4, 5]), plain.step([0, 1], [4, 5]), atol=ATOL, rtol=0)


def test_rows_that_would_not_fit_share_their_prompt():
    model = small_model("llama")
    with stepping(model, [3], 2, rows=2, compile=True) as stepper:
        assert isinstance(stepper, ReplayStepper)
    with pytest.warns(match="no effect"), stepping(model, [3], 2, rows=10**7, compile=True) as stepper:
        assert isinstance(stepper, Stepper)


def test_what_a_replay_would_miss_is_not_replayed():
    model = small_model("llama")
    with model.model.norm.register_forward_pre_hook(lambda *_: None):
        assert replay_key(model) is None
    with torch.autocast(DEVICE):
        assert replay_key(model) is None
    assert replay_key(model)
    model.lm_head = type("Adapted", (torch.nn.Linear,), {})(32, 64).to(DEVICE)
    assert replay_key(model) is None
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert replay_key(small_model("llama", rope_parameters=rope)) is None
    assert replay_key(small_model("gemma", use_bidirectional_attention=True)) is None


def test_kept_first_lines_take_no_steps(merging, monkeypatch):
    def write():
        calls = []
        with merging.model.register_forward_hook(lambda *_: calls.append(None)):
            (poem,) = merging.compose("rain", [4, 4, 3], keep=["The rain is here,", "the night is long,"], trace=True)
        return poem, len(calls)

    poem, few = write()
    monkeypatch.setattr("bragi.constraint.automaton.Constraint.forced_tokens", lambda self, state, most: [])
    stepped, many = write()
    assert poem.text == stepped.text and poem.score == pytest.approx(stepped.score, abs=1e-3) and few <= many - 10
    masses = [each.trace.to_frame().masked_mass.tolist() for each in (poem, stepped)]
    assert masses[0] == pytest.approx(masses[1], abs=1e-4)


@needs_cuda
def test_a_gpu_writes_the_poems_of_a_cpu(merging):
    on_cpu = MetricGenerator(copy.deepcopy(merging.model), merging.tokenizer, "cpu")
    poems = [[poem.text for poem in g.compose("rain", "limerick", n=3, particles=4)] for g in (merging, on_cpu)]
    assert poems[0] == poems[1] and replay._SHELVES[merging.model]


@needs_cuda
@pytest.mark.parametrize("bias", [False, True])
def test_a_graph_survives_the_freeing_of_cublas_workspaces(bias):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "initializer_range": 0.01}
    stepper = replaying(small_model("llama", mlp_bias=bias, **sizes).bfloat16(), [3, 4, 5], 2)
    stepper.start(1)
    before = stepper.step([0], [6]).clone()
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does
    torch.cuda.empty_cache()
    others = [torch.ones(2**size, dtype=torch.uint8, device=DEVICE) for size in (20, 22, 25) for _ in range(8)]
    stepper.start(1)
    assert torch.equal(stepper.step([0], [6]), before) and all((other == 1).all() for other in others)


@needs_cuda
def test_one_thread_samples_while_another_records(merging):
    with ThreadPoolExecutor(1) as pool:
        recording = pool.submit(lambda: [merging.compose("rain", [2], particles=size) for size in range(1, 12)])
        while not recording.done():
            assert scan(merging("so", form=[3], do_sample=True)).syllables == [3]
    assert len(recording.result()) == 11
