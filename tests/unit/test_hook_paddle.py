"""Paddle's variables, from those of the launchers."""

import os

import pytest

from kvstore_hvd.hook import paddle_variables
from kvstore_hvd.process import children

MPICH = {"PMI_SIZE": "4", "PMI_RANK": "3", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": n for name, n in zip(("SIZE", "RANK", "LOCAL_RANK", "LOCAL_SIZE"), "4312")
}
SLURM = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_NODEID": "2"}
SLURM["SLURM_STEP_TASKS_PER_NODE"] = "1(x2),2"


@pytest.fixture
def described(monkeypatch):
    def describe(variables):
        monkeypatch.setattr(os, "environ", dict(variables))
        paddle_variables.describe_launch()
        return os.environ

    return describe


@pytest.mark.parametrize("launch", [MPICH, OPEN_MPI, SLURM, SLURM | {"WORLD_SIZE": "4", "RANK": "3"}])
def test_each_launcher_is_read(described, launch):
    variables = described(launch)
    names = "TRAINER_ID", "TRAINERS_NUM", "RANK_IN_NODE", "LOCAL_SIZE"
    assert [variables[f"PADDLE_{name}"] for name in names] == ["3", "4", "1", "2"]
    assert variables["PADDLE_TRAINER_ENDPOINTS"].split(",")[3] == variables["PADDLE_CURRENT_ENDPOINT"]


@pytest.mark.parametrize(("visible", "gpu"), [("", "1"), ("4,6", "1"), ("6", "0")])
def test_a_rank_takes_the_visible_gpu_of_its_local_rank(described, visible, gpu):
    assert described(MPICH | {"CUDA_VISIBLE_DEVICES": visible})["FLAGS_selected_gpus"] == gpu


@pytest.mark.parametrize(
    "launch",
    [
        {},
        {"PMI_SIZE": "1"},
        {"WORLD_SIZE": "2", "RANK": "1"},
        MPICH | {"PADDLE_CURRENT_ENDPOINT": "node:6170"},
    ],
)
def test_other_processes_are_left_alone(described, launch):
    assert described(launch) == launch


@pytest.mark.parametrize("given", [{}, {"PADDLE_TRAINERS_NUM": "1"}])
def test_a_ranks_child_keeps_what_it_is_given(described, monkeypatch, given):
    monkeypatch.setattr(children, "_has_started_mpi", False)
    rank = described(MPICH)
    children.mark_rank_as_taken()
    child = {name: text for name, text in rank.items() if not name.startswith("PADDLE_")} | given
    monkeypatch.setattr(children, "_has_started_mpi", False)
    assert described(child) == child


@pytest.mark.parametrize(("launch", "size"), [("the same", None), ("another", "4")])
def test_variables_that_a_script_has_removed_come_back_only_with_another_launch(described, launch, size):
    rank = described(OPEN_MPI | {"PMIX_NAMESPACE": "the same"})
    child = {name: text for name, text in rank.items() if not name.startswith("PADDLE_")}
    assert described(child | {"PMIX_NAMESPACE": launch}).get("PADDLE_TRAINERS_NUM") == size


def test_paddles_launcher_gets_back_what_the_user_had_set(described):
    variables = described(MPICH | {"PADDLE_NNODES": "7"})
    assert variables["PADDLE_NNODES"] == "2"
    paddle_variables.hand_back()
    paddle_variables.describe_launch()
    assert [item for item in variables.items() if item[0].startswith("PADDLE_")] == [("PADDLE_NNODES", "7")]
