"""Files that bragi 0.1.0 (`data/v1`) and 0.2.0 wrote still open whole. Never regenerate them.

They are unedited, except that the paths in those of 0.2.0 were made relative to their folder.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from bragi import BragiError, Form, MetricGenerator, Poem
from bragi.decoding.trace import Trace
from bragi.evaluation import load_results, run_sweep, summarize
from bragi.training import fine_tune, load_corpus, train_transformer

SAVED = Path(__file__).parent / "data" / "v1"


def test_a_poem_and_its_trace():
    poem = Poem.load(SAVED / "poem.json")
    assert poem.text == "the fire\nfuss,\nthe fire?" and poem.form == Form([2, 1, 2], refrains={3: 1})
    assert poem.trace == Trace.load(SAVED / "trace.json") and poem.trace.text == poem.text
    assert json.loads(poem.to_json()) == json.loads((SAVED / "poem.json").read_bytes())


def test_a_model():
    logits = MetricGenerator.from_pretrained(SAVED / "model", device="cpu").model(torch.tensor([[1, 2, 3]])).logits
    assert logits[0, -1, :3].tolist() == pytest.approx([-0.0320, -0.0334, -0.0593], abs=1e-4)


def test_a_run_is_still_known_as_the_same_run(tmp_path):
    folder = shutil.copytree(SAVED / "model", tmp_path / "model")
    poems = ["The kettle sings,\nthe doorbell rings.", "A heron stands\non empty sands."]
    sizes = {"vocab_size": 300, "d_model": 8, "num_layers": 1, "num_heads": 1, "max_len": 256}
    assert len(train_transformer(poems, folder, steps=4, enable_progress_bar=False, **sizes).history) == 4


def test_a_sweep():
    assert load_results(SAVED / "results").text.tolist() == ["egbert.", "dyer!"]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A copy of what 0.2.0 saved, as the working folder."""
    monkeypatch.chdir(folder := shutil.copytree(SAVED.with_name("0.2.0"), tmp_path / "saved"))
    return folder


def holds(new, old):
    """Whether `new` has all that `old` has. A later format may add to it."""
    if isinstance(old, dict):
        return all(holds(new[name], part) for name, part in old.items() if name != "format_version")
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_a_searched_poem_and_its_trace(saved):
    poem = Poem.load("poem.json")
    assert poem.text == poem.trace.text == "The rain\nMight drain." and poem.form == Form([2, 2], ["01", "01"], "AA")
    assert poem.settings["keep"] == {1: "The rain"} and poem.trace == Trace.load("trace.json")
    assert holds(json.loads(poem.to_json()), json.loads((saved / "poem.json").read_bytes()))


@pytest.mark.parametrize(
    ("name", "logits"), [("model", [0.0341, -0.1597, -0.1331]), ("adapter", [0.3010, 0.1260, 0.6017])]
)
def test_a_trained_model_and_an_adapter(saved, name, logits):
    model = MetricGenerator.from_pretrained(name, device="cpu").model
    assert model(torch.tensor([[1, 2, 3]])).logits[0, -1, :3].tolist() == pytest.approx(logits, abs=1e-4)
    assert model.config.trained_on == ["codes"]


def test_a_sweep_that_gained_a_topic_holds_each_poem_once(saved):
    lines = [json.loads(line) for line in (saved / "results" / "results-0.jsonl").read_text().splitlines()]
    results = load_results("results")
    assert len(lines) == 15 and summarize(results).poems.tolist() == [9]
    for column in lines[0].keys() - {"format", "format_version", "stress_fit", "rhyme_fit"}:
        assert results[column].tolist() == [line[column] for line in lines[6:]]  # those judged among three topics


@pytest.mark.filterwarnings("ignore:This model's corpus")
def test_a_sweep_goes_on_in_an_old_folder(saved):
    old = load_results("results")
    new = run_sweep(["rain", "a fox"], [2], ["mask"], "model", 3, "results", judge=False)
    assert load_results("results").id.tolist() == [*old.id[6:], *new.id]
    assert load_results("results", old.id.tolist()).text.tolist() == old.text.tolist()


@pytest.mark.parametrize("name", ["model", "adapter"])
def test_an_interrupted_run_resumes_on_its_own_split(saved, name, recwarn):
    options = {"steps": 8, "batch_size": 2, "checkpoint_every": 4, "enable_progress_bar": False, "accelerator": "cpu"}
    if name == "model":
        train, folder = train_transformer, saved / "interrupted"
        options |= {"vocab_size": 300, "d_model": 8, "num_layers": 1, "num_heads": 1, "max_len": 256}
    else:
        train, folder = fine_tune, saved / "interrupted-adapter"
        options |= {"base_model": "base", "rank": 2, "learning_rate": 0.02}
        record = json.loads((folder / "run.json").read_text()) | {"base_model": str((saved / "base").resolve())}
        (folder / "run.json").write_text(json.dumps(record))
    begun = torch.load(folder / "last.ckpt")["callbacks"]["History"]["rows"]
    corpus = load_corpus("poems")  # with a README and a shared header, so that today's split is another
    recwarn.clear()
    run = train(corpus, folder, **options)
    assert not [each for each in recwarn if "ModelCheckpoint" in str(each.message)]
    assert len(begun) == 4 and run.history.train_loss[:4].tolist() == [row["train_loss"] for row in begun]
    ours, theirs = (load_file(next(each.glob("*.safetensors"))) for each in (folder, saved / name))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert len(train(corpus, folder, **options).history) == 8
    with pytest.raises(BragiError, match="gradient_clip_val"):
        train(corpus, folder, gradient_clip_val=9, **options)
