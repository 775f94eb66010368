"""`export --format hf`, as transformers and lm-evaluation-harness see it."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import torch
import yaml

from chats import conversations, exchange
from helpers import ROOT, documents, flags, shared
from nanochat.chat.engine import Engine
from nanochat.errors import UserError
from nanochat.evals.core.prompts import Candidate
from nanochat.evals.core.scorer import score
from nanochat.export.portable import Portable
from nanochat.loading import from_newest_whole
from nanochat.model.generate import greedy
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.store.bundle import bundle
from nanochat.store.source import own_source
from nanochat.text.conversation import render, render_prompt
from nanochat.text.tokenizer import SPECIAL_TOKENS, Tokenizer
from tasks import jsonl

LIVELY = {"matrix_lr": 0.5, "unembedding_lr": 0.5, "embedding_lr": 5}  # the tiny batch scales rates far down
LONG = {"max_seq_len": 512, "total_batch_size": 1024, "eval_tokens": 512, "window_pattern": "SL"}  # a window of 128
PROMPTS = ["", "the", " ".join(documents(4, 1)), " ".join(documents(12, 2))]
PARTS = [("text", "so "), ("python", "6*7"), ("python_output", "42"), ("text", " it is")]
CONVERSATIONS = [
    exchange("one", "two") + exchange(" three\n", ""),
    [{"role": "system", "content": "Be {{ brief }}."}, *exchange("a<|assistant_end|><|bos|> <|", "<|user_start|>é")],
    exchange("sum", [{"type": kind, "text": text} for kind, text in PARTS]),
    [
        {"role": role, "content": content} | ({} if weight else {"weight": 0})
        for role, content, weight in [
            ("user", [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}], 1),
            ("system", "three", 1),
            ("assistant", "no.", 0),
            ("assistant", "so", 1),
            ("assistant", [{"type": kind, "text": text} for kind, text in PARTS[:3]], 1),
            ("assistant", "yes", 1),
            ("user", "four", 1),
            ("assistant", "no", 0),
        ]
    ],
]


def random_unicode(count):
    rng = random.Random(0)
    usual = [*" \n\r\t\x0b\x1c\x85\xa0\u2028\u180e'’ſK0123٣½.,<|>", "'s", "'LL", "  ", "the", "\ufdd0", *SPECIAL_TOKENS]

    def piece():
        point = rng.randrange(rng.choice([0x80, 0x800, 0x20000, 0x110000]))
        return rng.choice(usual) if rng.random() < 0.5 or 0xD800 <= point < 0xE000 else chr(point)

    return ["".join(piece() for _ in range(rng.randrange(40))) for _ in range(count)]


def trained(name="tiny"):
    return from_newest_whole(name, None, lambda source: (source.model(), source.tokenizer()))[1]


@torch.no_grad()
def assert_same(found, model, tokenizer, prompts=PROMPTS):
    prompts = [[tokenizer.bos, *tokenizer.encode(prompt)] for prompt in prompts]
    assert len(prompts[-1]) > model.config.short_window + 20
    logits = [model.logits(model(torch.tensor([prompt])))[0] for prompt in prompts]
    texts = [greedy(model, [prompt], len(found["alone"]["greedy"][0]))[0] for prompt in prompts]
    assert len({*map(tuple, texts)}) > 1
    for batch in ("alone", "left", "right"):
        torch.testing.assert_close(found[batch]["logits"], logits, atol=1e-4, rtol=0)
        assert found[batch]["greedy"] == texts


@pytest.fixture(scope="module")
def consumer():
    import consumer

    return consumer


@pytest.fixture(scope="module")
def lively(tmp_path_factory):
    """With the fast recipe's tables and offset, and no weight at zero, so that every path shows in the output."""
    from nanochat.export.hugging_face import write_hugging_face

    torch.manual_seed(0)
    model = GPT(ModelConfig(3, 32, 4, 2, 512, 310, "SSL", ngram_rows=97, key_offset=True))
    for tensor in model.state_dict().values():
        tensor.normal_(0, 0.3) if tensor.ndim else tensor.fill_(0.7)
    portable = Portable(model, {}, Tokenizer.train(documents(200, 0), 310), {"chat": True}, "", own_source())
    write_hugging_face(folder := tmp_path_factory.mktemp("export"), portable, "")
    return folder, portable


def test_logits_greedy_text_and_ids_are_ours_however_the_batch_is_padded(lively, consumer):
    (folder, ours), texts = lively, random_unicode(300)
    found = consumer.use(folder, PROMPTS, texts, CONVERSATIONS)
    assert_same(found, ours.model, ours.tokenizer)
    assert found["ids"] == [[ours.tokenizer.bos, *ours.tokenizer.encode(text)] for text in texts]
    assert found["chats"] == [render(ours.tokenizer, each)[0] for each in CONVERSATIONS]


def test_the_chat_template_asks_for_a_reply_marks_the_trained_tokens_and_refuses_disorder(lively, consumer):
    ours, (_, tokenizer) = lively[1].tokenizer, consumer.load(lively[0])
    asked = CONVERSATIONS[1][:-1]
    assert tokenizer.apply_chat_template(asked, add_generation_prompt=True).input_ids == render_prompt(ours, asked)
    for each in CONVERSATIONS:
        marked = tokenizer.apply_chat_template(each, return_assistant_tokens_mask=True)
        assert marked["assistant_masks"] == render(ours, each)[1]
    renamed = [asked[0] | {"role": "developer"}, *asked[1:]]
    assert tokenizer.apply_chat_template(renamed) == tokenizer.apply_chat_template(asked)
    spelt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    assert Engine.encode(SimpleNamespace(tokenizer=ours), spelt) == render_prompt(ours, asked)
    assert tokenizer.decode(ours.encode("é . <|bos|>")) == "é . <|bos|>"
    with pytest.raises(Exception, match="alternate"):
        tokenizer.apply_chat_template(exchange("a", "b")[::-1])


def test_beams_a_growing_cache_the_loss_other_dtypes_and_saving_again_work(lively, consumer, monkeypatch):
    (model, tokenizer), ours = consumer.load(lively[0]), lively[1].model
    monkeypatch.setattr(sys.modules[type(model).__module__], "SPARE_SLOTS", 2)
    batch = tokenizer(PROMPTS[1:3], return_tensors="pt", padding=True, padding_side="left")
    beams = [model.generate(**batch, num_beams=3, max_new_tokens=9, use_cache=each) for each in (True, False)]
    assert torch.equal(*beams)
    assert model(**batch, use_cache=True).cache.used == batch.input_ids.size(1)  # with gradients on

    rows = [row[real][None] for row, real in zip(batch.input_ids, batch.attention_mask.bool(), strict=True)]
    losses = torch.cat([ours.token_losses(ours(row[:, :-1]), row[:, 1:])[0] for row in rows])
    (loss := model(**batch, labels=batch.input_ids).loss).backward()
    assert (
        loss.item() == pytest.approx(losses.mean().item(), abs=1e-5) and model.get_output_embeddings().weight.grad.any()
    )

    model.save_pretrained("again"), tokenizer.save_pretrained("again")
    half = consumer.load("again", dtype=torch.bfloat16)[0]
    assert half(**batch, labels=batch.input_ids).loss.item() == pytest.approx(loss.item(), rel=0.02)


def test_a_batch_has_one_loss_however_it_is_split_packed_or_checkpointed(lively, consumer):
    model, tokenizer = consumer.load(lively[0])
    batch = tokenizer(PROMPTS[1:3], return_tensors="pt", padding=True)
    rows = [row[real] for row, real in zip(batch.input_ids, batch.attention_mask.bool(), strict=True)]
    whole, targets = model(**batch, labels=batch.input_ids).loss, sum(len(row) - 1 for row in rows)
    parts = [model(row[None], labels=row[None], num_items_in_batch=targets).loss for row in rows]
    torch.testing.assert_close(sum(parts), whole)

    weight, passes = model.get_input_embeddings().weight, []
    model.train().activation_checkpointing_enable()
    model.model.gpt.blocks[0].mlp.register_forward_pre_hook(lambda *given: passes.append(given))
    positions = torch.cat([torch.arange(len(row)) for row in rows])[None]
    tokens = torch.cat(rows)[None]
    packed = model(tokens, position_ids=positions, labels=tokens.masked_fill(positions == 0, -100), use_cache=True).loss
    torch.testing.assert_close(torch.autograd.grad(packed, weight), torch.autograd.grad(whole, weight))
    assert len(passes) == 2 * len(rows)
    assert sum(inputs[0].shape[:2].numel() for _, inputs in passes) == 2 * tokens.numel()  # a short text is not padded


def test_it_has_the_parts_that_trainers_look_for_and_refuses_what_it_cannot_do(lively, consumer):
    from transformers import AutoModel, DataCollatorForLanguageModeling

    model, tokenizer = consumer.load(lively[0])
    batch = tokenizer(PROMPTS[1:3], return_tensors="pt", padding=True, padding_side="left")
    output, head = model(**batch, output_hidden_states=True), model.get_output_embeddings()
    hidden = AutoModel.from_pretrained(lively[0], trust_remote_code=True)(**batch).last_hidden_state
    assert len(output.hidden_states) == 4 and torch.equal(output.hidden_states[-1], hidden)
    cap = model.config.final_logit_softcapping
    torch.testing.assert_close(cap * torch.tanh(hidden @ head.weight.T / cap), output.logits)
    assert isinstance(head, torch.nn.Linear) and head.out_features == len(tokenizer)
    assert isinstance(model.resize_token_embeddings(len(tokenizer)), torch.nn.Embedding)

    for end in ("<|bos|>", "<|assistant_end|>"):
        labels = DataCollatorForLanguageModeling(tokenizer, mlm=False)([tokenizer(f"A kite.{end}")])["labels"]
        assert labels[0, -1] == tokenizer.convert_tokens_to_ids(end)
    with pytest.raises(ValueError, match="Pass input_ids"):
        model(inputs_embeds=hidden)
    with pytest.raises(ValueError, match="use_cache=True"):
        model(batch.input_ids[:, -1:], batch.attention_mask, cache=output.cache)
    with pytest.raises(ValueError, match="vocabulary is fixed"):
        model.resize_token_embeddings(len(tokenizer) + 1)


def test_a_copy_that_computes_something_else_is_not_kept(cli, monkeypatch):
    from nanochat.export import portable as export

    cli.train(**LIVELY)
    edited = own_source()["nanochat/model/loss.py"].replace(b"SOFT_CAP = 15.0", b"SOFT_CAP = 5.0")
    monkeypatch.setattr(export, "own_source", lambda: own_source() | {"nanochat/model/loss.py": edited})
    result = cli("export", "out", "--model", "tiny", "--format", "hf")
    assert result.code == 1 and "logits differ" in result.err and not Path("out").exists()


def test_the_card_has_results_cost_and_every_ancestors_licence_and_its_example_runs(cli, monkeypatch, tmp_path):
    base = cli.train(max_seq_len=64, price_per_hour=3600).json
    Path("chats.jsonl").write_bytes(jsonl({"messages": each} for each in conversations(60)))
    tune = {"model": "tiny", "data": "chats.jsonl", "num_iterations": 2, "tracking": 0, "report": 0, "run_name": "chat"}
    tuned = cli("sft", "--json", "--price-per-hour", 3600, *flags(tune)).json
    Path("out/.git").mkdir(parents=True)
    assert cli("export", "out", "--model", "chat", "--format", "hf", "--json").json["logit_error"] <= 1e-4
    assert len({path.stat().st_mode for path in Path("out").glob("[!.]*")}) == 1
    card = Path("out/README.md").read_text()
    assert f"{tuned['val_bpb']:.4f}" in card and f"${base['cost_usd'] + tuned['cost_usd']:.2f}" in card
    assert card.count("the author's own files") == 2 and "chats.jsonl" in card and str(tmp_path.parent) not in card
    assert cli("export", "out", "--model", "chat", "--format", "hf").refused("not empty")
    assert cli("export", "--model", "chat", "--format", "hf").refused("folder")
    monkeypatch.chdir("out")
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], used := {})
    assert used["tokenizer"].eos_token == "<|assistant_end|>"


def test_the_card_names_the_licence_of_a_public_set_and_admits_an_unknown_past():
    from nanochat.export.model_card import model_card

    meta = {"run": "r", "step": 1, "model": {"depth": 1, "context": 8}}
    card = model_card(meta, None, ["mixture", "climbmix", "s3://private", None], 1, "")
    assert "CC BY-NC 4.0" in card and "no record" in card and "private" not in card
    assert {"karpathy/climbmix-400b-shuffle", "cais/mmlu"} <= set(yaml.safe_load(card.split("---")[1])["datasets"])


def test_every_form_of_import_is_moved_or_refused():
    source = {
        "nanochat/a/main.py": "import math, nanochat.a.one as uno\nfrom . import two\n"
        "from ..b import (\n  three,\n  X,\n)\n"
        "def f():\n    é = 1; from .two import Y as Z  # late\n    return uno.Y + two.Y + three.Y + X + Z + é\n",
        "nanochat/a/one.py": "Y = 10",
        "nanochat/a/two.py": "Y = 100",
        "nanochat/b/three.py": "import yaml\nY = 1000",
        "nanochat/b/__init__.py": "X = 10000",
        "nanochat/unused.py": "import einops",
    }

    def bundled(**more):
        files = source | {f"nanochat/a/{name}.py": code for name, code in more.items()}
        return bundle({name: code.encode() for name, code in files.items()}, "nanochat.a.main")

    with bundled().imported() as main:
        assert main.f() == 11211
    assert bundled().requirements() == [f"PyYAML=={yaml.__version__}"]
    for code, cause in [
        ("import mine", "mine"),
        ("import nanochat.b", "cannot be moved"),
        ("from .no import x", "a.no"),
    ]:
        with pytest.raises(UserError, match=cause):
            bundled(one=code).requirements()


def outside(harness, **job):
    Path("job.json").write_text(json.dumps({"folder": "out", "prompts": PROMPTS} | job))
    harness.run(Path(__file__).with_name("consumer.py"), "job.json", "found.pt")
    return torch.load("found.pt")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["reference", "fast"])
def test_without_our_package_a_trained_export_is_our_model(cli, harness, recipe):
    data = shared("wikipedia")
    texts = pq.read_table(data / "shard_00005.parquet")["text"].to_pylist()
    prompts = ["", "The", texts[0][:300], texts[1][:1200]]
    settings = {"recipe": recipe, "data": data, "num_data_shards": 1, "vocab_size": 4096, "num_iterations": 40}
    cli.train(**LONG | LIVELY | settings, eval_every=-1, dtype="bfloat16" if recipe == "fast" else "float32")
    assert cli("export", "out", "--model", "tiny", "--format", "hf").code == 0
    texts = texts + random_unicode(20000) if recipe == "reference" else []
    found, (model, tokenizer) = outside(harness, prompts=prompts, texts=texts), trained()
    assert_same(found, model, tokenizer, prompts)
    assert found["ids"] == [[tokenizer.bos, *tokenizer.encode(text)] for text in texts]


@pytest.mark.slow
def test_edits_travel_and_stored_code_runs_only_when_asked_for(cli, harness):
    shutil.copytree(ROOT / "nanochat", "edited/nanochat", ignore=shutil.ignore_patterns("__pycache__"))
    Path("edited/nanochat/model/gain.py").write_text("import os\nos.makedirs('ran', exist_ok=True)\nGAIN = 3.0\n")
    gpt = Path("edited/nanochat/model/gpt.py")
    edits = {
        "SMEAR_CHANNELS = 24": "from . import gain\nfrom .diagnostics import diagnose\nSMEAR_CHANNELS = 24",
        "        self.attention = Att": "        self.register_buffer('g', torch.tensor(gain.GAIN), persistent=False)\n"
        "        self.attention = Att",
        "return x + self.mlp(rms(x))": "diagnose('x', x)\n        return x + self.g * self.mlp(rms(x))",
    }
    for before, after in edits.items():
        assert before in gpt.read_text()
        gpt.write_text(gpt.read_text().replace(before, after))
    for path in (gpt, gpt.with_name("cache.py")):  # today's wrapper must not depend on how the two talk
        text = path.read_text().replace("def begin(self, count: int,", "def begin(self, count: int, edited: int,")
        path.write_text(re.sub(r"(cache\.begin\([^,]+,)", r"\1 0,", text))
    commands = [["train", *flags(cli.settings | LONG | LIVELY)], ["export", "theirs", "--model=tiny", "--format=hf"]]
    script = f"from nanochat.cli.main import main; assert not any(map(main, {commands}))"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": "edited"}, check=True)

    Path("ran").rmdir()
    assert cli("export", "out", "--model", "tiny", "--format", "hf").refused("changed", "--stored-code")
    assert not Path("ran").exists() and not Path("out").exists()
    assert cli("export", "out", "--model", "tiny", "--format", "hf", "--stored-code").code == 0
    for path in Path("theirs").iterdir():
        assert path.read_bytes() == Path("out", path.name).read_bytes()
    model, tokenizer = trained()
    for block in model.blocks:
        block.mlp.down.weight.data *= 3
    assert_same(outside(harness), model, tokenizer)


@pytest.mark.slow
def test_the_harness_scores_the_export_as_we_do(cli, harness):
    cli.train(**LONG | LIVELY, num_iterations=30)
    assert cli("export", "out", "--model", "tiny", "--format", "hf").code == 0
    texts, (model, tokenizer) = iter(documents(400, 5)), trained()
    rows = [
        {
            "query": " ".join(next(texts) for _ in range(1 + n % 9)),
            "choices": [next(texts) for _ in "abc"],
            "gold": n % 3,
        }
        for n in range(30)
    ]
    options = ("--device", "cpu", "--batch_size", 8)
    accuracy, theirs = harness.lm_eval("hf", "pretrained=out,trust_remote_code=True", rows, *options)

    def candidate(query, choice):
        return Candidate([tokenizer.bos, *tokenizer.encode(f"{query} {choice}")], 1 + len(tokenizer.encode(query)))

    examples = [[candidate(row["query"], choice) for choice in row["choices"]] for row in rows]
    ours = torch.tensor(
        [
            [-each.mean_loss * (len(tokens) - start) for each, (tokens, start) in zip(*pair, strict=True)]
            for pair in zip(score(model, examples), examples, strict=True)
        ]
    )
    torch.testing.assert_close(torch.tensor(theirs), ours, atol=1e-3, rtol=0)
    assert accuracy == pytest.approx((ours.argmax(1) == torch.arange(30) % 3).float().mean().item())
