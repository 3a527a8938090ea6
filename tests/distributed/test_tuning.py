"""The example scripts on two and four gloo processes, against one."""

import pytest
import torch

from tests.distributed.tuning import RESUMED, RUNS, SIZES, tune
from tests.formats.builders import read_weights
from tests.releases.stored import assert_ends_as_the_release_did
from tests.support import GRADIENT_TOLERANCE, error
from tests.training.conftest import offline  # noqa: F401 - a fixture


@pytest.mark.parametrize("name", RUNS)
def test_a_script_logs_and_saves_what_it_does_in_one_process(ranks, folder, tmp_path, name):
    expected = tune(folder, name, tmp_path, per_device_train_batch_size=2, per_device_eval_batch_size=2)
    assert expected[0]["grad_norm"] > 0.5  # so it was clipped
    for logs in ranks(SIZES[name], f"tuned {name}"):
        for figure in ("loss", "grad_norm", "eval_loss", "expert_load_max"):
            wanted = [log[figure] for log in expected if figure in log]
            assert wanted
            assert [log[figure] for log in logs if figure in log] == pytest.approx(wanted, GRADIENT_TOLERANCE), figure

    actual, wanted = read_weights(folder / f"tuned {name}"), read_weights(tmp_path)
    assert actual.keys() == wanted.keys()
    start = read_weights(folder / "to tune")
    for key, tensor in wanted.items():
        assert error(actual[key], tensor) < GRADIENT_TOLERANCE, key
    # What training changed, which is small beside the weights. A LoRA's second factor starts at zero.
    changed = [key for key in wanted if ".lora_A." not in key]
    updates = [
        torch.cat([(tensors[key].double() - start.get(key, 0)).flatten() for key in changed])
        for tensors in (actual, wanted)
    ]
    assert updates[1].any()
    assert error(*updates) < GRADIENT_TOLERANCE


def test_a_resumed_run_ends_with_the_same_bytes(ranks, folder):
    assert [result["steps"] for result in ranks(2, "resumed")] == [1, 1]
    actual, expected = read_weights(folder / "resumed"), read_weights(folder / f"tuned {RESUMED}")
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert torch.equal(actual[key], tensor), key


def test_ranks_skip_a_step_together_and_stop_together(ranks, folder):
    assert [result["status"] for result in ranks(2, "upset")] == [143, 143]
    assert sorted(path.name for path in (folder / "upset").iterdir()) == ["checkpoint-2", "run_settings.json"]
    for rank in range(2):
        saved = torch.load(folder / "upset" / "checkpoint-2" / f"rank_{rank}.pt")
        assert all(weight.isfinite().all() for weight in saved["weights"].values())
        assert {int(moments["step"]) for moments in saved["optimizer"]["state"].values()} == {1}


def test_a_run_of_the_first_release_resumes(ranks, folder):
    assert [result["steps"] for result in ranks(2, "resumed from 0.1.0")] == [1, 1]
    assert_ends_as_the_release_did(folder / "0.1.0", "two ranks")


@pytest.mark.parametrize("size", [2, 4])
def test_full_tuning_resumes_from_a_release_that_split_fewer_weights(ranks, folder, size):
    assert [result["steps"] for result in ranks(size, "resumed from version 2")] == [1] * size
    assert_ends_as_the_release_did(folder / "version 2", f"{size} ranks")

    # Checkpoint 1 is the release's. Under `ep_size`, the experts are shared out as they were.
    files = (folder / "version 2" / f"{size} ranks resumed" / f"checkpoint-{step}" / "rank_0.pt" for step in (1, 2))
    before, after = (torch.load(file)["weights"] for file in files)
    halved = {key.rpartition("moe.")[2] for key, x in after.items() if 2 * x.numel() == before[key].numel()}
    experts = {"experts.gate_up_proj", "experts.down_proj"} if size == 4 else set()
    assert halved == {"routed_expert_down_proj.weight", "routed_expert_up_proj.weight"} | experts
