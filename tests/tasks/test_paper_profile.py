"""The `paper` profile's data, on made-up rows in the layout and the columns of the real datasets."""

from statistics import fmean

import datasets
import pytest

from ablate import lab
from ablate.planning.plan import make_plan
from ablate.rewards.maths import is_correct
from ablate.spec.spec import load_spec
from ablate.tasks import sources
from ablate.tasks.dataset import load_dataset
from support import ONE_ARM, ROOT, plan_of, write_parquet, write_rows


def simple_rl(n):
    question = f"What is {n} + 1?"
    return {
        "prompt": [{"role": "user", "content": f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"}],
        "target": "A worked solution.",
        "reward_model": {"ground_truth": str(n + 1), "style": "rule"},
        "extra_info": {"question": question, "answer": str(n + 1), "index": n, "level": 1, "split": "train"},
    }


def deep_math(n):
    return {
        "question": f"Problem {n}",
        "final_answer": ("Yes", "False")[n % 2] if n % 5 == 0 else str(n),
        "difficulty": n % 23 / 2 - 1,
        "topic": "Algebra",
        "r1_solution_1": r"\boxed{0}",
    }


def olympiad(n, answer):
    row = {"id": n, "question": f"Olympiad {n}", "solution": ["Worked."], "final_answer": [answer], "context": None}
    return row | {"image_1": None, "is_multiple_answer": "," in answer, "unit": None}


REPOSITORIES = {
    "hkust-nlp/SimpleRL-Zoo-Data": {
        "simplelr_qwen_gsm8k_level1/train.parquet": [simple_rl(n) for n in range(6000)],
        "simplelr_qwen_gsm8k_level1/test.parquet": [simple_rl(n) for n in range(6000, 7000)],
        "simplelr_qwen_level3to5/train.parquet": [simple_rl(n) for n in range(7000, 8000)],
    },
    "zwhe99/DeepMath-103K": {
        f"data/train-0000{shard}-of-00002.parquet": [deep_math(n) for n in range(shard, 16_000, 2)] for shard in (0, 1)
    },
    "HuggingFaceH4/MATH-500": {"test.jsonl": [{"problem": "Math", "solution": "Worked.", "answer": r"\frac{1}{2}"}]},
    "math-ai/olympiadbench": {"test.parquet": [olympiad(1, "$2^{10}$"), olympiad(2, "$3$,$5$")]},
    "math-ai/minervamath": {"test.jsonl": [{"question": "Minerva", "answer": "1.6"}]},
    "math-ai/amc23": {"test-00000-of-00001.parquet": [{"id": 0, "question": "AMC", "answer": "27"}]},
    "HuggingFaceH4/aime_2024": {
        "data/train-00000-of-00001.parquet": [{"problem": "AIME 24", "solution": "Worked.", "answer": "025"}]
    },
    "math-ai/aime25": {"test.jsonl": [{"problem": "AIME 25", "answer": 70, "id": "0"}]},
}
RIGHT_ANSWERS = {
    "math500": ["0.5"],
    "olympiadbench": ["1024", "5, 3"],
    "minerva": ["1.6"],
    "amc23": ["27"],
    "aime24": ["25"],
    "aime25": ["70"],
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    for name, files in REPOSITORIES.items():
        for file, rows in files.items():
            (path := folder / name / file).parent.mkdir(parents=True, exist_ok=True)
            (write_parquet if path.suffix == ".parquet" else write_rows)(path, rows)
    (folder / "Qwen").mkdir()
    for size, scale in (("4B", "small"), ("8B", "large")):
        for suffix, kind in (("-Base", "base"), ("", "aligned")):
            (folder / f"Qwen/Qwen3-{size}{suffix}").symlink_to(lab.WEIGHTS / f"qwen3-{scale}-{kind}")
    load = datasets.load_dataset

    def load_stand_in(name, subset, **options):
        return load(str(folder / name), subset, cache_dir=str(folder / "cache"), **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets, "load_dataset", load_stand_in)
        patch.chdir(folder)  # A folder there is taken before the hub's model of that name.
        yield folder
    sources._read.cache_clear()  # It holds the stand-ins under the real names.


@pytest.fixture(scope="module")
def tiers(hub):
    plan = plan_of(hub, ONE_ARM + "across: {difficulty: [easy, medium, hard]}", profile="paper", seeds=1)
    return dict(zip(("easy", "medium", "hard"), (load_dataset(x.config) for x in plan.setups.values()), strict=True))


@pytest.mark.parametrize("sweep", sorted(path.stem for path in ROOT.glob("sweeps/study/*.yaml")))
def test_the_studys_sweeps_plan_with_limits_relative_to_the_profiles(hub, sweep):
    plan = make_plan(load_spec(sweep, profile="paper", seeds=1))
    limits = {setup.config.rollout.max_tokens for setup in plan.setups.values()}
    assert limits == ({8192, 16384, 20480} if sweep == "claim_8" else {8192})


def test_each_tier_has_5000_problems_and_few_of_yes_or_no(tiers):
    assert [len(each.train) for each in tiers.values()] == [5000] * 3
    assert [sum(problem.answer.isalpha() for problem in each.train) for each in tiers.values()] == [0, 250, 250]


def test_easy_is_bare_questions_from_the_easy_training_file(tiers):
    problems = list(tiers["easy"].train)
    assert {(each.question, each.answer, each.messages) for each in problems} <= {
        (f"What is {n} + 1?", str(n + 1), ()) for n in range(6000)
    }
    assert max(int(each.answer) for each in problems) > 5900


def test_medium_is_the_easiest_and_hard_leans_to_the_difficult(tiers):
    rows = list(map(deep_math, range(16_000)))
    medium, hard = (
        {each.question: each.row["difficulty"] for each in tiers[name].train} for name in ("medium", "hard")
    )
    left = [row["difficulty"] for row in rows if row["question"] not in medium and row["final_answer"].isdigit()]
    assert max(medium.values()) <= min(left)
    assert fmean(hard.values()) > fmean(row["difficulty"] for row in rows) + 1.5
    assert 0 < min(hard.values()) < 2


def test_every_tier_has_the_six_benchmarks_and_their_answers_can_be_graded(tiers):
    assert len({each.digests["eval"] for each in tiers.values()}) == 1
    sets = tiers["medium"].eval
    assert list(sets) == list(RIGHT_ANSWERS)
    for name, answers in RIGHT_ANSWERS.items():
        for problem, answer in zip(sets[name], answers, strict=True):
            grades = [is_correct(problem.answer, rf"\boxed{{{given}}}") for given in (answer, "3")]
            assert grades == [True, False], problem
