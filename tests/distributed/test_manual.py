from safetensors.torch import load_file


def test_the_samples_run_on_two_ranks(ranks, folder):
    first, second = ranks(2, "the manual")
    assert first == second
    assert any(".experts.w1.lora_A" in key for key in load_file(folder / "adapter" / "adapter_model.safetensors"))
