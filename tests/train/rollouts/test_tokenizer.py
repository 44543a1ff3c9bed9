import pytest
from tiny_models import EOS, LAB_MODEL, save_tiny_model
from tokenizers import processors
from transformers import AutoTokenizer

from ablate.config import RunConfig
from ablate.errors import InputError
from ablate.tasks.dataset import load_dataset
from ablate.tasks.problem import Problem
from ablate.train.rollouts.prompts import fit
from ablate.train.rollouts.tokenizer import Tokenizer
from ablate.train.types import Completion
from support import write, write_rows

BOS = 60
TEMPLATE = (
    "60 {% for m in messages %}{{ m.content }} ; {% endfor %}{% if add_generation_prompt %}+{% endif %}"
    "{% if enable_thinking is false %} - {% endif %}"
)
CHAT = Problem("", "", messages=(("system", "7"), ("user", "1"), ("assistant", "2"), ("user", "3")))


def config_of(chat_template=None, options=None, max_tokens=8, **data):
    model = {"path": "x", "chat_template": chat_template, "template_options": options or {}}
    return RunConfig.model_validate(
        {"model": model, "data": {"train": {"task": "puzzle"}, **data}, "rollout": {"max_tokens": max_tokens}}
    )


def tokenizer_for(folder, **settings):
    return Tokenizer(folder, config_of(**settings))


@pytest.fixture
def chat_model(tmp_path):
    """Like Llama's, its tokenizer adds a BOS, and its chat template writes one too."""
    tokenizer = AutoTokenizer.from_pretrained(LAB_MODEL, bos_token="60", chat_template=TEMPLATE)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("60 $A", special_tokens=[("60", BOS)])
    tokenizer.save_pretrained(save_tiny_model(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (BOS, 1, 2, 64, 61)),
        ({"system": "9"}, (BOS, 9, 64, 1, 2, 64, 61)),
        ({"chat_template": False}, (BOS, 1, 2)),
        ({"chat_template": False, "system": "9", "template": "{question} ?"}, (BOS, 9, 1, 2, 63)),
        ({"chat_template": False, "template": "60 {question}"}, (BOS, 1, 2)),
    ],
)
def test_a_prompt_has_one_bos(chat_model, settings, expected):
    assert tokenizer_for(chat_model, **settings).prompt(Problem("1 2", "")) == expected


def test_braces_in_a_template_are_text():
    assert tokenizer_for(LAB_MODEL, template=r"{question} \boxed{}").prompt(Problem("1", "")) == (1, 67)


def test_stop_tokens_come_from_the_generation_config_too(tmp_path):
    write(save_tiny_model(tmp_path) / "generation_config.json", '{"eos_token_id": [7, 8]}')
    assert tokenizer_for(tmp_path).stop_ids == {7, 8, EOS}


def test_text_leaves_out_the_stop_token_and_ids_beyond_the_tokenizer():
    tokenizer = tokenizer_for(LAB_MODEL)
    assert tokenizer.text(Completion((1, 500, 2, EOS), (), truncated=False)) == "1 2"
    assert tokenizer.text(Completion((1, 500, 2, 7), (), truncated=True)) == "1 2 7"


def test_a_chat_template_that_the_model_lacks_and_a_prompt_beyond_its_context_are_refused():
    with pytest.raises(InputError, match="has no chat template"):
        tokenizer_for(LAB_MODEL, chat_template=True)
    assert tokenizer_for(LAB_MODEL, max_tokens=1022).prompt(Problem("1 2", "")) == (1, 2)
    with pytest.raises(InputError, match="context of 1024"):
        tokenizer_for(LAB_MODEL, max_tokens=1023).prompt(Problem("1 2", ""))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "60 7 ; 1 ; 2 ; 3 ; +"),
        ({"system": "9", "template": "{question} ?"}, "60 9 ; 1 ; 2 ; 3 ? ; +"),
        ({"options": {"enable_thinking": False}}, "60 7 ; 1 ; 2 ; 3 ; + -"),
        ({"chat_template": False}, "60 7 1 2 3"),
    ],
)
def test_a_conversation(chat_model, settings, expected):
    tokenizer = tokenizer_for(chat_model, **settings)
    assert tokenizer.shown(tokenizer.prompt(CHAT)) == expected


def test_a_begun_reply_is_continued(chat_model):
    assert tokenizer_for(chat_model).prompt(Problem("", "", messages=CHAT.messages[1:3]))[:4] == (BOS, 1, 64, 2)
    assert 61 not in tokenizer_for(chat_model).prompt(Problem("", "", messages=CHAT.messages[1:3]))


@pytest.mark.parametrize(
    "settings", [{"options": {"thinking": False}}, {"options": {"enable_thinking": False}, "chat_template": False}]
)
def test_an_option_that_would_do_nothing_is_refused(chat_model, settings):
    with pytest.raises(InputError, match="would have no effect"):
        tokenizer_for(chat_model, **settings)


@pytest.mark.parametrize(("cut", "expected"), [("left", (5, 6, 7)), ("right", (1, 2, 3)), ("middle", (1, 6, 7))])
def test_an_overlong_prompt_is_cut(cut, expected):
    tokenizer = tokenizer_for(LAB_MODEL, overlong=cut, max_prompt_tokens=3)
    assert tokenizer.prompt(Problem("1 2 3 4 5 6 7", "")) == expected
    assert tokenizer.prompt(Problem("1 2 3", "")) == (1, 2, 3)


@pytest.mark.parametrize("limit", [7, 20, 45, 64])
def test_overlong_prompts_are_counted_exactly(chat_model, tmp_path, limit):
    def file(name, word):
        return {
            "path": str(write_rows(tmp_path / name, [{"question": f"{word} " * n, "answer": 1} for n in range(1, 61)]))
        }

    def fitted(overlong):
        config = config_of(
            train=file("a.jsonl", 1), eval=[file("b.jsonl", 22)], system="9", max_prompt_tokens=limit, overlong=overlong
        )
        return fit(load_dataset(config), Tokenizer(chat_model, config))

    over = 60 - (limit - 5)  # BOS, the system message, two ends of a turn, and the generation prompt.
    filtered, cut = fitted("filter"), fitted("left")
    assert filtered.metrics() == cut.metrics() == {"prompts/overlong_train": over, "prompts/overlong_eval": over}
    assert (len(filtered.dataset.train), len(cut.dataset.train), cut.longest) == (60 - over, 60, limit)
    with pytest.raises(InputError, match=rf"^{over} of the prompts .* data.max_prompt_tokens \({limit}\)"):
        fitted("refuse")
