from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from reid.errors import UserError
from reid.evaluation.evaluator import evaluate_method
from reid.sweep.config import Sweep
from reid.sweep.local_run import run_plan_locally
from reid.sweep.planner import SweepPlan
from reid.sweep.task_planner import TaskPlanner
from reid.trial.data_config import DatasetCache
from tests.helpers import PARSER, TINY


@pytest.fixture
def create_plan(workspace_root):
    def create(grid, evaluate=None, **settings):
        content = {
            "name": "study",
            "grid": {"dataset": "synthetic", "method": "baseline"} | grid,
            "set": TINY | settings,
        }
        sweep = Sweep.from_mapping(content | {"evaluate": evaluate}, {}, Path(), "test")
        return SweepPlan.from_sweep(sweep, DatasetCache(workspace_root))

    return create


def count_task_types(tasks):
    return Counter(type(task).__name__.removesuffix("Task") for task in tasks)


def list_dependency_types(task, tasks):
    return sorted({type(other).__name__.removesuffix("Task") for other in tasks if other.key in task.dependencies})


def test_planner_computes_each_depth_shard_once_for_all_weathers_and_trials(create_plan):
    tasks = create_plan(
        {"weather": ["clean", "fog", "rain", "mixed"], "seed": [0, 1]}, depth="dpt"
    ).list_pending_tasks()
    # The dataset has one training shard and one test shard.
    assert count_task_types(tasks) == {"DepthShard": 2, "WeatherShard": 4, "Training": 8, "Evaluation": 8}
    seen_keys = set()
    for task in tasks:
        assert task.dependencies <= seen_keys
        seen_keys.add(task.key)
    assert len(seen_keys) == len(tasks)
    dependencies = {
        task.request.trial.condition.weather: list_dependency_types(task, tasks)
        for task in tasks
        if task.key.startswith("train/")
    }
    assert dependencies == {"clean": [], "fog": ["WeatherShard"], "rain": ["WeatherShard"], "mixed": ["DepthShard"]}
    assert all(list_dependency_types(task, tasks) == ["DepthShard"] for task in tasks if hasattr(task, "condition"))


def test_planner_adds_only_what_is_missing(create_plan, cpu):
    plan = create_plan({"weather": "fog"}, epochs=1)
    tasks = plan.list_pending_tasks()
    assert not any(task.is_complete() for task in tasks)
    run_plan_locally(plan, cpu)
    assert all(task.is_complete() for task in tasks)
    assert create_plan({"weather": "fog"}, epochs=1).list_pending_tasks() == []
    more_seeds = create_plan({"weather": "fog", "seed": [0, 1]}, epochs=1)
    assert count_task_types(more_seeds.list_pending_tasks()) == {"Training": 1, "Evaluation": 1}
    more_tests = create_plan({"weather": "fog"}, {"weather": ["fog", "rain"]}, epochs=1)
    assert count_task_types(more_tests.list_pending_tasks()) == {"WeatherShard": 1, "Evaluation": 1}


def test_planner_trains_one_parser_and_later_uses_the_one_in_the_model(create_plan, cpu, workspace_root):
    settings = PARSER | {"parser_epochs": 1, "epochs": 1}
    tasks = create_plan({"method": "tvrvi", "weather": "fog", "seed": [0, 1]}, **settings).list_pending_tasks()
    assert count_task_types(tasks) == {"Parser": 1, "WeatherShard": 2, "Mask": 2, "Training": 2, "Evaluation": 2}
    assert all(
        list_dependency_types(task, tasks) == ["Parser", "WeatherShard"] for task in tasks if hasattr(task, "rows")
    )

    run_plan_locally(create_plan({"method": "tvrvi"}, **settings), cpu)
    workspace_root.parsers_directory.delete()
    plan = create_plan({"method": "tvrvi"}, {"weather": "rain"}, **settings)
    assert count_task_types(plan.list_pending_tasks()) == {"WeatherShard": 1, "Mask": 1, "Evaluation": 1}
    run_plan_locally(plan, cpu)
    assert plan.get_pending_trials() == []


def test_evaluate_method_never_builds_its_inputs(create_plan, cpu, workspace_root):
    (request,) = create_plan({"weather": "fog"}).trials.values()
    with pytest.raises(UserError, match="missing or damaged"):
        list(evaluate_method(request.trial.build_method(), request.evaluations, cpu))
    assert not workspace_root.derived_directory.exists()


DEPTH_WEATHER = """
from reid.weather import WeatherTransform


class Smoke(WeatherTransform):
    requires_depth = True

    def forward(self, images, context):
        return images / 2
"""


def test_tasks_that_run_a_weather_file_need_a_worker_of_their_own(create_plan, tmp_path):
    (tmp_path / "smoke.py").write_text(DEPTH_WEATHER)
    grid = {"weather": ["smoke.py", "mixed", "fog"]}
    tasks = create_plan(grid, {"weather": "clean"}, mix=["clean", "smoke.py"], depth="dpt").list_pending_tasks()
    isolated = [task for task in tasks if task.user_code_version]
    assert count_task_types(isolated) == {"WeatherShard": 1, "Training": 1, "Evaluation": 1}
    assert all("smoke" in task.key or "mixed" in task.key for task in isolated)
    assert len({task.user_code_version for task in isolated}) == 1


def test_planner_does_not_alternate_depth_and_weather_shards(create_plan):
    plan = create_plan({"weather": "fog"}, depth="dpt")
    (request,) = plan.trials.values()
    trial, planner = request.trial, TaskPlanner()
    planner.plan_images((trial.dataset, trial.condition, np.arange(len(trial.dataset.index))))
    assert [type(task).__name__ for task in planner.pop_tasks()] == 2 * ["DepthShardTask"] + 2 * ["WeatherShardTask"]
