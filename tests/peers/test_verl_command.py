"""The sweeps that keep verl as the trainer, given to verl's own config, sampler and metrics. Nothing is trained."""

from pathlib import Path

import pytest

from ablate.spec.yaml_nodes import load_file
from ablate.verl_import import keep_verl
from support import ROOT, puzzles, verl_row, write_parquet

pytestmark = pytest.mark.peers
FOLDER = Path(pytest.importorskip("verl").__file__).parent / "trainer" / "config"

from hydra import compose, initialize_config_dir  # noqa: E402
from verl.trainer.ppo.metric_utils import process_validation_metrics  # noqa: E402
from verl.trainer.ppo.utils import create_rl_sampler  # noqa: E402
from verl.utils.config import omega_conf_to_dataclass, validate_config  # noqa: E402

OUT = "/runs (é), a=b/1"
COMMAND = [
    *("algorithm.adv_estimator=grpo", "data.val_files=test.parquet", "actor_rollout_ref.actor.shuffle=True"),
    *("actor_rollout_ref.rollout.name=vllm", "actor_rollout_ref.rollout.val_kwargs.n=2", "data.seed=7"),
    *("trainer.resume_mode=auto", "trainer.default_hdfs_dir=hdfs://a", "trainer.rollout_data_dir=dumps"),
]


@pytest.fixture(autouse=True)
def _in_a_folder_with_evaluation_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_parquet(tmp_path / "test.parquet", [verl_row(each, data_source="openai/gsm8k") for each in puzzles(2)])


def composed(command, seed, name="ppo_trainer"):
    words = [word for word in command["run"][3:] if not word.startswith("--")]
    for key, value in command["options"].items():
        words.append(f"{key}=[{','.join(value)}]" if isinstance(value, list) else f"{key}={value}")
    with initialize_config_dir(str(FOLDER), version_base=None):
        overrides = [word.replace("{seed}", str(seed)).replace("{out}", OUT) for word in words]
        return compose(name, overrides, return_hydra_config=True)


@pytest.fixture(params=["imported", "example"])
def sweep(request):
    if request.param == "imported":
        return keep_verl(COMMAND)["sweep"]
    return load_file(ROOT / "examples/verl/sweep.yaml").to_python()


def test_the_seed_decides_the_data_order_and_reaches_the_sampler(sweep):
    pytest.importorskip("torchdata")  # verl shuffles with it.
    configs = [composed(sweep["base"]["command"], seed) for seed in (0, 0, 1)]
    first, again, other = (list(create_rl_sampler(config.data, range(100))) for config in configs)
    assert first == again != other
    assert [omega_conf_to_dataclass(config.actor_rollout_ref.rollout).seed for config in configs] == [0, 0, 1]


def test_a_run_writes_to_its_own_folder_and_does_not_resume(sweep):
    config = composed(sweep["base"]["command"], 0)
    assert (config.trainer.default_local_dir, config.hydra.run.dir) == (f"{OUT}/checkpoints", f"{OUT}/hydra")
    assert (config.trainer.resume_mode, config.trainer.default_hdfs_dir) == ("disable", None)
    assert config.trainer.test_freq > 0


def test_verl_logs_the_score_under_the_sweeps_name(sweep):
    samples = composed(sweep["base"]["command"], 0).actor_rollout_ref.rollout.val_kwargs.n
    scores = process_validation_metrics(["openai/gsm8k"] * samples, ["uid"] * samples, {"acc": [1.0] * samples})
    assert sweep["metric"] in [f"val-core/openai/gsm8k/acc/{name}" for name in scores["openai/gsm8k"]["acc"]]


def test_megatron_is_seeded_too():
    command = keep_verl(["--config-name=ppo_megatron_trainer", *COMMAND])["sweep"]["base"]["command"]
    actor = composed(command, 3, "ppo_megatron_trainer").actor_rollout_ref.actor
    assert (actor.megatron.seed, actor.data_loader_seed) == (3, 3)


def test_verl_accepts_the_example():
    config = composed(load_file(ROOT / "examples/verl/sweep.yaml").to_python()["base"]["command"], 0)
    validate_config(config, use_reference_policy=False, use_critic=False)
    assert config.trainer.n_gpus_per_node == 1
