"""The small transformer. Each test is a fault that the plain way of writing it has."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from lightning import Trainer

from bragi import BragiError, Form, MetricGenerator
from bragi.transformer import DecoderOnlyTransformer, resolve_warmup_cosine_learning_rate


def make(num_tokens=50, **options):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "max_len": 200, "num_layers": 2, "num_heads": 4, "d_ff": 64}
    return DecoderOnlyTransformer(num_tokens, **sizes | options)


@pytest.fixture
def tokens():
    return torch.randint(1, 50, (3, 10), generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("grad", [False, True])
def test_cached_logits_equal_the_full_pass_at_every_split(tokens, grad):
    model = make()
    with torch.set_grad_enabled(grad):
        for first in range(1, 9):
            for second in range(first + 1, 10):
                cache, parts = None, []
                for part in tokens.tensor_split([first, second], 1):
                    logits, cache = model.forward_with_cache(part, cache)
                    parts.append(logits)
                torch.testing.assert_close(torch.cat(parts, 1), model(tokens))


@torch.no_grad()
def test_the_cache_is_written_in_place_and_grows():
    model, tokens, cache, places = make(), torch.randint(50, (2, 150)), None, set()
    for token in tokens.split(1, 1):
        logits, cache = model.forward_with_cache(token, cache)
        places.add(cache.layers[0].keys.data_ptr())
    assert len(places) <= 3
    torch.testing.assert_close(logits, model(tokens)[:, -1:])


@torch.no_grad()
def test_continuing_twice_reordering_and_cropping(tokens):
    model = make()
    _, shared = model.forward_with_cache(tokens[:, :4], None)
    _, first = model.forward_with_cache(tokens[:, 4:7], shared)
    other, _ = model.forward_with_cache(tokens[:, 7:], shared)
    torch.testing.assert_close(other, model(torch.cat([tokens[:, :4], tokens[:, 7:]], 1))[:, 4:])
    torch.testing.assert_close(model.forward_with_cache(tokens[:, 7:], first)[0], model(tokens)[:, 7:])
    first.crop(-2)
    torch.testing.assert_close(model.forward_with_cache(tokens[:, 5:], first)[0], model(tokens)[:, 5:])
    first.reorder_cache(order := torch.tensor([2, 2, 0, 1]))
    torch.testing.assert_close(model.forward_with_cache(tokens[order, 5:], first)[0], model(tokens[order])[:, 5:])


@torch.no_grad()
def test_left_padding_does_not_move_logits(tokens):
    model, mask = make(), (torch.arange(10) >= torch.tensor([[0], [3], [6]])).long()
    _, cache = model.forward_with_cache(tokens[:, :8], None, mask[:, :8])
    logits, _ = model.forward_with_cache(tokens[:, 8:], cache, mask)
    for row, start in enumerate([0, 3, 6]):
        torch.testing.assert_close(logits[row], model(tokens[row : row + 1, start:])[0, -2:])
    with pytest.raises(BragiError, match="attention_mask"):
        model.forward_with_cache(tokens[:, 8:], cache)


@pytest.mark.parametrize("d_model", [32, 256, 1024])
def test_the_first_loss_is_near_that_of_guessing(d_model):
    batch = torch.randint(8000, (4, 33))
    assert make(8000, d_model=d_model).compute_chunked_loss(batch[:, :-1], batch[:, 1:]).item() == pytest.approx(
        math.log(8000), abs=0.3
    )


@pytest.mark.parametrize(("pad_token_id", "padding"), [(None, -100), (0, 0), (0, -100)])
def test_the_chunked_loss_and_its_gradient_are_the_plain_ones(tokens, pad_token_id, padding):
    model, labels = make(pad_token_id=pad_token_id, loss_chunk_size=7), tokens.roll(1)
    labels[0, 0], labels[1:, 6:] = pad_token_id is not None, padding  # id 0 is a real label unless it is the padding
    losses = (
        model.compute_chunked_loss(tokens, labels),
        F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten(), ignore_index=padding),
    )
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, model.embedding.weight) for loss in losses))


def test_the_chunked_loss_keeps_no_logits(tokens):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: kept.append(tensor.shape) or tensor, lambda tensor: tensor
    ):
        make(777, loss_chunk_size=7).compute_chunked_loss(tokens, tokens)
    assert kept and not any(shape[-1:] == (777,) for shape in kept)


def test_edges(tokens):
    loss = make(pad_token_id=0).compute_chunked_loss(tokens, tokens * 0)
    loss.backward()
    assert loss == 0 and resolve_warmup_cosine_learning_rate(10, 1.0, 0.1, 10, 10) == 0.1
    with pytest.raises(BragiError, match="max_len"):
        make(max_len=9)(tokens)
    with pytest.raises(ValueError, match="together"):
        make(lr_warmup_steps=5)


def test_lightning_trains_on_the_schedule_and_reloads(tokens, tmp_path):
    model = make(lr_warmup_steps=2, lr_total_steps=8, min_learning_rate=1e-4, use_fused_optimizer=True)
    trainer = Trainer(
        max_steps=5, logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu"
    )
    loader = torch.utils.data.DataLoader([(tokens, tokens)] * 5, batch_size=None)
    trainer.fit(model, loader, loader)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(
        resolve_warmup_cosine_learning_rate(5, 1e-3, 1e-4, 2, 8)
    )
    assert {"train_loss", "val_loss"} <= set(trainer.callback_metrics)
    trainer.save_checkpoint(path := tmp_path / "model.ckpt")
    torch.testing.assert_close(DecoderOnlyTransformer.load_from_checkpoint(path)(tokens), model(tokens))


@pytest.mark.parametrize("failing", ["write_bytes", "write_text"])
def test_a_full_disk_leaves_the_previous_model(tokens, tmp_path, monkeypatch, failing):
    def disk_full(path, *args, **kwargs):
        path.touch()
        raise OSError(28, "No space left on device")

    (first := make()).save_pretrained(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(type(tmp_path), failing, disk_full)
        make(num_layers=1).save_pretrained(tmp_path)
    torch.testing.assert_close(DecoderOnlyTransformer.from_pretrained(tmp_path)(tokens), first(tokens))
    make(num_layers=1).save_pretrained(tmp_path)
    assert len(DecoderOnlyTransformer.from_pretrained(tmp_path).blocks) == 1 and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade bragi"),
        ({"d_model": 64}, "sizes do not match"),
        ({"weights": "../x"}, "missing or changed"),
    ],
)
def test_a_damaged_or_newer_folder_says_so(tmp_path, change, message):
    make().save_pretrained(tmp_path)
    (config := tmp_path / "config.json").write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(BragiError, match=message):
        MetricGenerator.from_pretrained(tmp_path)


def test_the_generator_drives_it(merging_tokenizer, tmp_path):
    make(len(merging_tokenizer)).save_pretrained(tmp_path)
    merging_tokenizer.save_pretrained(tmp_path)
    g, form = MetricGenerator.from_pretrained(tmp_path), Form([4, 5], rhyme="AA")
    batch = g(["so", "a much longer prompt"], form=form, num_beams=3)
    assert batch[0] == g("so", form=form, num_beams=3) == g("so", form=form, num_beams=3, use_cache=False)
    assert (
        g("so so so", form=form)
        == g("so so so", form=form, prompt_lookup_num_tokens=2)
        == g("so so so", form=form, assistant_model=make(len(merging_tokenizer), num_layers=1))
    )
    assert all(
        form.check(text).ok for text in [*batch, g("so", form=form, do_sample=True), g.compose("rain", form)[0].text]
    )
    with pytest.raises(BragiError, match="cache_implementation"):
        g("so", form=form, cache_implementation="static")


@torch.no_grad()
def test_two_continuations_token_by_token_and_a_crop_in_place():
    model, tokens = make(), torch.randint(50, (2, 2, 40))
    tokens[1, :, :5] = tokens[0, :, :5]
    caches = [model.forward_with_cache(tokens[0, :, :5], None)[1]] * 2
    for place in range(5, 40):
        for side in (0, 1):
            logits, caches[side] = model.forward_with_cache(tokens[side, :, place, None], caches[side])
            torch.testing.assert_close(logits[:, 0], model(tokens[side, :, : place + 1])[:, -1])
    _, cache = model.forward_with_cache(tokens[0, :, :9], None)
    start = cache.layers[0].keys.data_ptr()
    cache.crop(-4)
    hidden = model.forward_hidden(tokens[1, :, 5:6], None, cache)
    torch.testing.assert_close(hidden, model.forward_hidden(tokens[1, :, :6])[:, -1:])
    assert cache.layers[0].keys.data_ptr() == start
