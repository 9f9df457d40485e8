import json
import subprocess
import sys

import pytest
import torch

from oracles import snr

TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"


@pytest.fixture(scope="module")
def folders(drive_path, micro, tmp_path_factory, pytestconfig):
    found = [tmp_path_factory.mktemp(name) for name in ("one", "two")]
    for launcher, folder in zip(([sys.executable], TORCHRUN), found, strict=True):
        command = [*launcher, pytestconfig.rootpath / "tests/ranked.py", drive_path, micro, folder]
        done = subprocess.run(command, capture_output=True, text=True, timeout=900)
        assert not done.returncode, done.stderr[-5000:]
    return found


@pytest.fixture(params=[0, 1])
def results(request, folders):
    """Of the lone process, and of one of the two ranks."""
    return torch.load(folders[0] / "rank-0", weights_only=False), torch.load(
        folders[1] / f"rank-{request.param}", weights_only=False
    )


def test_two_ranks_give_the_ranges_and_scores_of_one(results):
    one, two = results
    torch.testing.assert_close(two["ranges"], one["ranges"], atol=0, rtol=0)
    assert two["scores"] == one["scores"] != {}
    assert json.dumps(two["eval"]) == json.dumps(one["eval"])
    assert (two["eval"]["samples"], two["eval"]["nd_score"] > 0.5) == (20, True)


@pytest.mark.parametrize("command", ["train", "pretrain", "qat"])
def test_two_ranks_give_the_gradients_of_one(results, command):
    """From the ninth step on, a frame meets the state that its own rank kept."""
    one, two = (item[command] for item in results)
    assert min(map(snr, one, two)) > 50


def test_two_ranks_write_one_submission(folders):
    assert (folders[0] / "results.json").read_bytes() == (folders[1] / "results.json").read_bytes()


def test_a_broken_run_resumes_to_the_same_weights(results):
    for steps, whole, resumed in (item["resumed"] for item in results):
        assert steps == 3
        torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


def test_under_torchrun_the_command_prints_one_answer(short_drive):
    command = [*TORCHRUN, "-m", "qtempfusion", "eval", "--model", "tiny", "--data", short_drive, "--json"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True, timeout=900).stdout)["samples"] == 2
