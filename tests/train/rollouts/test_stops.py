"""Where a response ends, and what of it the rewards get."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import EOS, LAB_MODEL, edit_json, save_tiny_model, train_here, with_tokens

from ablate.errors import InputError
from ablate.model_traits import corrections
from ablate.tasks.problem import Problem
from ablate.train.models import load_model
from ablate.train.rollouts.tokenizer import Tokenizer
from ablate.train.sampling.sampler import TorchSampler
from ablate.train.sampling.stop_strings import StopStrings
from ablate.train.types import Completion, Request, Sampling
from support import ONE_ARM, plan_of, setup_of, write_rows

PROMPT_END = "{% if add_generation_prompt %} + {% endif %}"
CHATML = "{% for m in messages %}<|im_start|> {{ m.content }} <|im_end|>\n{% endfor %}" + PROMPT_END
TEMPLATES = {
    "ChatML": (["<|im_end|>", "<|im_start|>"], CHATML, "<|im_end|>"),
    "an EOS only after the last turn": (
        ["<|end|>"],
        "{% for m in messages %}{{ m.content }} <|end|> {% endfor %}{% if not add_generation_prompt "
        "%}{{ eos_token }}{% endif %}",
        "<|end|>",
    ),
    "an EOS after every turn": (
        ["<|im_end|>"],
        "{% for m in messages %}{{ m.content }} <|im_end|>{{ eos_token }}{% endfor %}",
        "<|im_end|>",
    ),
    "the next role ends the turn": (
        ["<|user|>", "<|assistant|>"],
        "{% for m in messages %} <|{{ m.role }}|> {{ m.content }}{% endfor %}",
        "<|user|>",
    ),
    "a generation block": (
        ["<end_of_turn>"],
        "{% for m in messages %}{% generation %}{{ m.content }} <end_of_turn>{% endgeneration %}{% endfor %}",
        "<end_of_turn>",
    ),
    "the EOS ends the turn": (
        ["[INST]"],
        "{% for m in messages %}[INST] {{ m.content }} {{ eos_token }}{% endfor %}",
        None,
    ),
}


def tokenizer_of(folder, model, *overrides):
    return Tokenizer(model, setup_of(plan_of(folder, ONE_ARM, f"model.path={model}", *overrides)).config)


@pytest.mark.parametrize(("tokens", "template", "turn_end"), TEMPLATES.values(), ids=TEMPLATES)
def test_the_end_of_a_turn_stops_a_response_and_changes_the_id(tmp_path, tokens, template, turn_end):
    model = with_tokens(save_tiny_model(tmp_path / "model"), tokens, template)
    tokenizer = tokenizer_of(tmp_path, model)
    assert (tokenizer.turn_end, tokenizer.stop_ids) == (turn_end, {EOS, 50} if turn_end else {EOS})
    assert corrections(model, chat=True) == ["turn end"] * bool(turn_end)
    assert tokenizer_of(tmp_path, model, "model.chat_template=false").stop_ids == {EOS}
    assert corrections(model, chat=False) == []


def test_a_chat_model_that_declares_its_turn_end_keeps_its_id(tmp_path):
    model = with_tokens(save_tiny_model(tmp_path), *TEMPLATES["ChatML"][:2])
    edit_json(model / "generation_config.json", eos_token_id=[EOS, 50])
    assert corrections(model, chat=True) == []


def test_a_run_stops_at_the_turns_end_and_so_does_its_export(tmp_path):
    model = with_tokens(save_tiny_model(tmp_path / "model"), *TEMPLATES["ChatML"][:2])
    _, run = train_here(tmp_path, f"model.path={model}", "rollout.max_tokens=60")
    stopped = [row for row in run.rows("responses") if 50 in row["ids"]]
    assert stopped
    assert all(row["ids"].index(50) == row["length"] - 1 and not row["truncated"] for row in stopped)
    assert json.loads((run.final_weights / "generation_config.json").read_text())["eos_token_id"] == [50, EOS]


@pytest.mark.parametrize("stop", ["';'", "[64]", "['; 1', '- 5', 7]"])
def test_rollout_stop_cuts_the_response_that_would_have_been_sampled(tmp_path, stop):
    tokenizer, model = tokenizer_of(tmp_path, LAB_MODEL, f"rollout.stop={stop}"), load_model(LAB_MODEL)
    requests = [Request((12, 2, 4, 5, 5, 63), tuple(range(24)))]
    (whole,), (cut,) = (
        TorchSampler(model, *stops).sample(requests, Sampling(20))
        for stops in (([EOS],), (tokenizer.stop_ids, tokenizer.stop_strings))
    )
    strings = tokenizer.stop_strings.strings if tokenizer.stop_strings else ()
    for full, completion in zip(whole, cut, strict=True):
        ends = [
            n
            for n in range(1, len(full.ids) + 1)
            if full.ids[n - 1] in tokenizer.stop_ids or any(x in tokenizer.shown(full.ids[:n]) for x in strings)
        ]
        assert (completion.ids, completion.truncated) == (full.ids[: min(ends, default=None)], not ends)
    assert any(tokenizer.text(each).endswith(strings or ";") for each in cut)
    assert cut != whole


@given(
    st.lists(st.sampled_from(["a", "b", "ab", "ba", "é"]), min_size=1, max_size=12),
    st.text("abé", min_size=1, max_size=4),
)
def test_both_samplers_rules_find_the_same_end(tokens, string):
    stops = StopStrings((string,), "".join)
    ends = [n for n in range(1, len(tokens) + 1) if stops.are_in(tokens[max(0, n - stops.window) : n])]
    assert stops.end(tokens) == min(ends, default=None)
    assert not ends or stops.trimmed("".join(tokens[: ends[0]])).endswith(string)


@pytest.mark.parametrize(
    ("stop", "message"), [("[68]", "only 68 tokens"), ("['']", "rollout.stop"), ("[-1]", "rollout.stop")]
)
def test_a_stop_that_cannot_work_is_refused(tmp_path, stop, message):
    with pytest.raises(InputError, match=message):
        tokenizer_of(tmp_path, LAB_MODEL, f"rollout.stop={stop}")


@pytest.mark.parametrize(
    "tags",
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<code>", "</code>"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ],
)
def test_rewards_see_special_tokens_that_are_tags(tmp_path, tags):
    model = with_tokens(save_tiny_model(tmp_path / "model"), [*tags, "<|vision|>"])
    text = tokenizer_of(tmp_path, model).text(Completion((50, 1, 51, 52, 66, 7, EOS), (), truncated=False))
    assert text == f"{tags[0]} 1 {tags[1]} 7"
    assert corrections(model, chat=False) == ["tags"]


@pytest.mark.parametrize(
    ("template", "overrides", "problem", "prefill"),
    [
        (None, ["data.template={question} \\boxed{"], Problem("1", ""), "\\boxed{"),
        (CHATML + "<think>\n\n", [], Problem("1", ""), "<think>\n"),
        (CHATML, [], Problem("1 \\boxed{", ""), ""),
        (CHATML, [], Problem("", "", messages=(("user", "1"), ("assistant", "So \\boxed{"))), "So \\boxed{"),
    ],
)
def test_the_prefill_is_the_end_of_the_rendered_prompt(tmp_path, template, overrides, problem, prefill):
    model = with_tokens(save_tiny_model(tmp_path / "model"), TEMPLATES["ChatML"][0], template)
    overrides = [each.replace("=", "='") + "'" for each in overrides]
    assert tokenizer_of(tmp_path, model, *overrides).prefill(problem) == prefill


def test_a_run_grades_with_the_prefill(tmp_path):
    rows = [{"question": f"{n} ?", "answer": "1"} for n in range(10)]
    data = [
        f"data.train={write_rows(tmp_path / 'a.jsonl', rows)}",
        "data.eval=null",
        "data.template='{question} #### '",
    ]
    _, run = train_here(tmp_path, *data, "rewards=[format]")
    assert {row["score"] for row in run.rows("responses") if row["response"]} == {1}
