"""`ablate init` writes a sweep that works, wherever it is written and whatever is uncommented."""

import json
import re
import shlex
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from ablate import lab
from ablate.cli.starter import SCHEMA_FILE, write_starter
from ablate.errors import InputError
from ablate.planning.plan import make_plan
from ablate.spec.spec import load_spec
from ablate.spec.yaml_nodes import load_file
from support import cli, sums, write, write_rows

SWEEP = Path("sweep.yaml")
MODEL = "lab:qwen3-small-base"
COMMENTED_SETTING = re.compile(r"^( *)# (?!yaml-language-server)(?=[a-z_.]+: )", re.MULTILINE)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def setting(file, key):
    return load_spec(str(file)).base.settings[key].value


def test_the_starter_plans_by_the_command_that_it_prints():
    made = cli("init", "my sweep.yaml", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert made.returncode == 0, made.stderr[-2000:]
    assert not re.search(r"\| +torch$", made.stderr, re.MULTILINE)
    commands = [shlex.split(line, comments=True)[1:] for line in made.stdout.splitlines()[1:]]
    assert commands == [[*words, "my sweep.yaml"] for words in (["data", "inspect"], ["plan"], ["run"])]
    done = cli(*commands[1])
    assert done.returncode == 0, done.stderr
    assert "token_level" in done.stdout


@pytest.mark.parametrize("given", [(None, None), (MODEL, "train.jsonl")], ids=["lab", "own"])
def test_commented_settings_are_valid_alone_and_together(given):
    for index, name in enumerate(("train", "test", "harder")):
        write_rows(Path(f"{name}.jsonl"), sums(30, 30 * index))
    write(Path("reward.py"), "def compute_score(**row): return 1\n")
    write_starter(SWEEP, *given)
    text = SWEEP.read_text()
    named = re.match(r"# yaml-language-server: \$schema=(.+)\n", text)[1]
    validator = Draft7Validator(json.loads(Path(named).read_text()))
    alone = [text[: each.start()] + each[1] + text[each.end() :] for each in COMMENTED_SETTING.finditer(text)]
    assert len(alone) >= 9
    for variant in [text, *alone, COMMENTED_SETTING.sub(r"\1", text)]:
        validator.validate(load_file(write(SWEEP, variant)).to_python())
        plan = make_plan(load_spec(str(SWEEP), seeds=1))
    config = next(iter(plan.setups.values())).config
    assert (len(config.data.eval), len(config.rewards) > 1, config.lora.rank > 1) == (2, True, True)


@pytest.mark.parametrize(("model", "data", "unset"), [(None, "train.jsonl", "model.path"), (MODEL, None, "data.train")])
def test_with_one_flag_nothing_runs_until_the_other_is_set(model, data, unset, capsys):
    write_rows(Path("train.jsonl"), sums(30))
    write_starter(SWEEP, model, data)
    assert f"Set {unset}" in capsys.readouterr().out
    with pytest.raises(InputError, match=f"{unset} is not set"):
        make_plan(load_spec(str(SWEEP)))
    write(SWEEP, SWEEP.read_text().replace(f"# {unset}: ", f"{unset}: "))
    assert {"model.path", "data.train"} <= load_spec(str(SWEEP)).base.settings.keys()


@pytest.mark.parametrize("name", ["null", "1.10", "a: b #c", "{x}[y]", 'it\'s "so"\\n', "two\nlines", "größe\x85", "*"])
def test_names_stay_text(tmp_path, name):
    write_rows(tmp_path / name, sums(3))
    write_starter(SWEEP, MODEL, name)
    assert setting(SWEEP, "data.train") == {"path": str(tmp_path / name)}
    (tmp_path / name).unlink()
    write_starter(Path("second.yaml"), name, None)
    assert setting("second.yaml", "model.path") == name


@pytest.mark.parametrize("data", ["data/a.jsonl", "data/*.jsonl"])
@pytest.mark.parametrize("file", ["sweep.yaml", "new/deep/sweep.yaml", "../sweep.yaml", "link/sweep.yaml"])
def test_relative_paths_lead_to_the_same_files_from_any_folder(tmp_path, monkeypatch, file, data):
    home = tmp_path / "work[1]"
    wanted = write_rows(home / "data" / "a.jsonl", sums(3))
    (home / "model").symlink_to(lab.WEIGHTS / "qwen3-small-base")
    (tmp_path / "far" / "away").mkdir(parents=True)
    (home / "link").symlink_to(tmp_path / "far" / "away")
    monkeypatch.chdir(home)
    write_starter(Path(file), "model", data)
    monkeypatch.chdir(tmp_path / "far")
    assert str(tmp_path) not in (home / file).read_text()
    assert Path(setting(home / file, "data.train")["path"]).resolve() == wanted
    assert setting(home / file, "model.path") == str((home / "model").resolve())


def test_hub_names_and_absolute_paths_are_kept(tmp_path):
    write_starter(Path("a/hub.yaml"), "Qwen/Qwen2.5-0.5B", "someone/Maths-1.5-RL")
    assert setting("a/hub.yaml", "model.path") == "Qwen/Qwen2.5-0.5B"
    assert setting("a/hub.yaml", "data.train") == {"hub": "someone/Maths-1.5-RL"}
    write_starter(Path("a/file.yaml"), MODEL, data := str(write_rows(tmp_path / "a.jsonl", sums(3))))
    assert load_file(Path("a/file.yaml")).to_python()["base"]["data.train"] == data


def test_no_file_is_overwritten(capsys):
    schema = write(Path(SCHEMA_FILE), "mine")
    write_starter(SWEEP, None, None)
    assert "was not changed" in capsys.readouterr().err
    write(SWEEP, "mine too")
    with pytest.raises(InputError, match="exists"):
        write_starter(SWEEP, None, None)
    assert (schema.read_text(), SWEEP.read_text()) == ("mine", "mine too")


@pytest.mark.parametrize(
    ("file", "model", "data", "message"),
    [
        ("train.jsonl", None, None, "Your data goes after --data"),
        ("store.yaml", None, None, "cannot name the sweep's folder"),
        ("new/sweep.yaml", MODEL, "data/train.jsonl", "--data: there is no file"),
        ("new/sweep.yaml", "./model", None, "--model: there is no model folder"),
        ("sweep.yaml", "", None, "--model: the value is empty"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, file, model, data, message):
    with pytest.raises(InputError, match=message):
        write_starter(Path(file), model, data)
    assert list(tmp_path.iterdir()) == []
