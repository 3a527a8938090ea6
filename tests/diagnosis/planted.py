"""A fingerprint of the golden checkpoint, and the faults that the checks must find."""

import json
import shutil

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from kimi_hf.parallel.placement import ExpertFiles
from tests.parity.plain_model import PlainModel
from tests.support import GOLDEN, read_tensors

SOUND = GOLDEN / "k3-mxfp4"


class NotingPeaks(PlainModel):
    def results(self, ids):
        """Gives each layer's peak, and the last logits."""
        self.peaks = []
        logits = self.logits(ids)[-1]
        return torch.stack(self.peaks).view(len(ids), -1).amax(0)[1:].tolist(), logits

    def mix(self, name, bank, stream):
        if not name.endswith("mlp_res"):  # it is the running sum before a layer, or after the last
            self.peaks.append(stream.abs().max())
        return super().mix(name, bank, stream)


class WithOneEpsilon(NotingPeaks):
    """Computes as the source of K3's fingerprint does."""

    def rms(self, name, x, eps=None):
        return super().rms(name, x)


def plain_results(kind, folder, ids):
    return kind(json.loads((folder / "config.json").read_text())["text_config"], read_tensors(folder)).results(ids)


def golden_fingerprint():
    """The logits and tokens are those of Moonshot's code. The peaks come from the plain equations."""
    expected = load_file(SOUND / "expected.safetensors")
    ids, top = expected["text.input_ids"][0, :5].tolist(), expected["text.logits"][0, 4].topk(20)
    prompt = expected["greedy.prompt"].flatten().tolist()
    return {
        "credit": "The golden results.",
        "input_ids": ids,
        "peaks": plain_results(NotingPeaks, SOUND, ids)[0],
        "top_ids": top.indices.tolist(),
        "top_logits": top.values.tolist(),
        "prompt": prompt,
        "continuation": expected["greedy.sequence"].flatten().tolist()[len(prompt) :][:12],
    }


def changed(fingerprint, folder, **changes):
    (folder / "changed.json").write_text(json.dumps(json.loads(fingerprint.read_text()) | changes))
    return folder / "changed.json"


def a_log_by_channel(tensors, layer):
    """Gives what an engine computes that takes the stored values for a head's channels."""
    a_log, weight, bias = (f"{layer}.self_attn.{name}" for name in ("A_log", "f_b_proj.weight", "dt_bias"))
    factors = tensors[a_log].exp().repeat(len(tensors[bias]) // len(tensors[a_log]))
    tensors[weight], tensors[bias] = tensors[weight] * factors[:, None], tensors[bias] * factors
    tensors[a_log] = torch.zeros_like(tensors[a_log])


def swapped_halves(tensors, layer):
    for name, codes in tensors.items():
        if name.startswith(f"{layer}.") and name.endswith("_packed"):
            tensors[name] = codes // 16 + codes % 16 * 16


def wrong_slice(tensors, layer):
    """The last of four ranks has the first one's channels of each gate."""
    for name, rows in tensors.items():
        if name.startswith(f"{layer}.") and ".w1." in name:
            rows.chunk(4)[-1].copy_(rows.chunk(4)[0])


def not_a_number(tensors, layer):
    tensors[f"{layer}.self_attn.o_proj.weight"][0, 0] = torch.nan


FAULTS = [(a_log_by_channel, 2), (swapped_halves, 3), (wrong_slice, 1), (not_a_number, 2)]


def with_fault(folder, fault, layer):
    tensors = {name: x.clone() for name, x in read_tensors(SOUND).items()}
    fault(tensors, f"language_model.model.layers.{layer}")
    folder.mkdir()
    shutil.copyfile(SOUND / "config.json", folder / "config.json")
    save_file(tensors, folder / "model.safetensors")
    return folder


def with_a_wrong_slice_on_rank_1(function, *arguments):
    """Runs on each rank. In layer 2, the second gets the first one's slice of each down matrix."""
    right = ExpertFiles.slices

    def slices(self, path, module, *rest):
        for run, given in right(self, path, module, *rest):
            if dist.get_rank() == 1 and ".layers.2." in path:
                for name in (name for name in given if name.startswith("down")):
                    whole = torch.stack([self._reader(path, module)(expert)[name][0] for expert in run])
                    given[name] = whole.chunk(2, -1)[0].to(given[name].device)
            yield run, given

    ExpertFiles.slices = slices
    function(*arguments)
