"""The whole model on a GPU. A test fails if a kernel in this process falls back to its reference."""

import os
import random
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, CompileConfig, pipeline

from kimi_hf.demo.pictures import MODEL_FOLDER, draw_picture
from kimi_hf.ops import attention
from kimi_hf.ops.dispatch import WITH_KERNELS
from tests.support import GOLDEN, GOLDEN_NAMES, INFERENCE_KERNELS, OUTPUT_TOLERANCE, error, random_ids, tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*slower torch operator")]


def test_the_pipeline_answers_about_images_on_the_kernels(kernels_run):
    pipe = pipeline("image-text-to-text", model=str(MODEL_FOLDER), device_map="auto")
    assert (pipe.model.device.type, pipe.model.dtype) == ("cuda", torch.bfloat16)
    for picture in (draw_picture(random.Random(seed)) for seed in range(100, 106)):
        content = [{"type": "image", "image": picture.image}, {"type": "text", "text": "What is in the picture?"}]
        reply = pipe(text=[{"role": "user", "content": content}], max_new_tokens=40)[0]["generated_text"][-1]
        assert reply["content"] == f"A {picture.colour} {picture.shape}."
    assert kernels_run == {*INFERENCE_KERNELS, "linear_sum"}  # which only captured steps call


def test_the_demo_answers_on_a_host_with_no_c_compiler(tmp_path):
    environment = os.environ | {"CC": str(tmp_path / "missing"), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "kimi_hf", "demo", "--seed", "100"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    picture = draw_picture(random.Random(100))
    assert done.stdout.endswith(f"A {picture.colour} {picture.shape}.\n"), done.stderr
    assert done.stderr.count("a C compiler") == 1


@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_golden_outputs(name, kernels_run):
    model = AutoModelForCausalLM.from_pretrained(
        GOLDEN / name, dtype=torch.float32, device_map="cuda", use_kernels=True
    )
    expected = load_file(GOLDEN / name / "expected.safetensors", device="cuda")
    assert error(model(expected["text.input_ids"]).logits, expected["text.logits"]) < OUTPUT_TOLERANCE
    images = {key: expected[f"image.{key}"] for key in ("input_ids", "pixel_values", "grid_thws")}
    assert error(model(**images).logits, expected["image.logits"]) < OUTPUT_TOLERANCE
    for chunk in (None, 8):
        tokens = model.generate(
            expected["greedy.prompt"], max_new_tokens=24, eos_token_id=None, prefill_chunk_size=chunk
        )
        assert tokens.tolist() == expected["greedy.sequence"].tolist()
    assert kernels_run >= INFERENCE_KERNELS - ({"mxfp4_experts"} if name == "k3-options" else set())


def test_captured_decoding_of_a_padded_batch_equals_plain_decoding(kernels_run):
    model, mask = tiny_model().cuda(), torch.arange(12) >= torch.tensor([[0], [5]])
    inputs = {"input_ids": random_ids(2, 12).cuda(), "attention_mask": mask.long().cuda(), "max_new_tokens": 12}
    plain = model.generate(**inputs)
    kernels_run.clear()
    for _ in range(2):  # the second cache has other addresses
        captured = model.generate(**inputs, cache_implementation="static", compile_config=CompileConfig(fullgraph=True))
        assert torch.equal(captured, plain)
    assert {"kda_step", "mla_decode"} <= kernels_run
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("dim", [192, 160])  # cuDNN takes the first on Hopper
def test_attention_after_a_long_cache_builds_no_mask(dim):
    q, k = (torch.randn(tokens, 1, dim, device="cuda", dtype=torch.bfloat16) for tokens in (4096, 2**18))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = WITH_KERNELS.attention(q, k, k[..., :128], [0, len(q)], [0, len(k)], 0.3, True)
    assert torch.cuda.max_memory_allocated() - before < len(q) * len(k) / 2
    seen = k[: len(k) - len(q) + 1, 0].float()
    assert error(out[0, 0], (0.3 * seen @ q[0, 0].float()).softmax(0) @ seen[:, :128]) < 2**-7


def test_a_later_piece_of_a_prompt_attends_in_two_parts(monkeypatch):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(attention, "cudnn_attention", cudnn := Mock(wraps=attention.cudnn_attention))
    q, k, v = (
        torch.randn(n, 16, dim, device="cuda").bfloat16() for n, dim in ((8200, 192), (17001, 192), (17001, 256))
    )
    arguments = q, k, v[..., 128:], [0, len(q)], [0, len(k)], 0.2, True
    out = WITH_KERNELS.attention(*arguments)
    assert cudnn.call_count == 2
    exact = WITH_KERNELS.attention(*(x.float() for x in arguments[:3]), *arguments[3:])
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert error(out, exact) < 2 * error(WITH_KERNELS.attention(*arguments), exact)
    assert cudnn.call_count == 2


@torch.no_grad()
def test_the_decoders_step_never_waits_for_the_device(kernels_run):
    model, ids, mask = (
        tiny_model().to("cuda", torch.bfloat16),
        random_ids(2, 9).cuda(),
        torch.ones(2, 10, device="cuda"),
    )
    cache = model(ids[:, :8]).cache
    model(ids[:, 8:], attention_mask=mask[:, :9], cache=cache)
    torch.cuda.set_sync_debug_mode("error")
    try:
        # As `generate` calls it. A caller's own call first reads a mark of the weights.
        model.get_decoder()(ids[:, 8:], attention_mask=mask, cache=cache, _remember=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert "kda_step" in kernels_run
