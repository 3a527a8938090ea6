"""Seeded properties of the parser of ModelSlim's description. `KIMI_FUZZ` sets the number of examples."""

import json
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kimi_hf.formats.modelslim import (
    TAGS,
    Description,
    W4A8Dynamic,
    W4A8Mxfp,
    W8A8Dynamic,
    W8A8Mxfp8,
    W8A8Static,
    describe,
)
from kimi_hf.formats.stored_tensors import StoredTensor

seeded = settings(max_examples=int(os.environ.get("KIMI_FUZZ", 60)), derandomize=True, deadline=None, database=None)
F32 = torch.float32
SCALES = (("weight_scale", F32), ("weight_offset", F32))
SECOND = (("weight_scale_second", F32), ("weight_offset_second", torch.int64))


def static(kind):
    return ("input_scale", F32), ("input_offset", F32), ("deq_scale", kind), ("quant_bias", torch.int32)


ANY_VERSION = [
    *(None, W8A8Dynamic(), W8A8Dynamic(group=16), W4A8Mxfp(), W4A8Mxfp("W4A4_MXFP4"), W8A8Mxfp8()),
    *(W8A8Static(companions=static(kind) + more) for kind in (F32, torch.int64) for more in ((), SCALES)),
    W8A8Static("W8A8_MIX", companions=static(F32) + SCALES),
]
PACKED = [
    W4A8Dynamic(),
    W4A8Dynamic(bias_columns=16),
    W4A8Dynamic(group=16, companions=(*SCALES, *SECOND, ("scale_bias", F32))),
]
UNPACKED = [W8A8Dynamic("W4A8_DYNAMIC", 16, SCALES + SECOND)]
prefixes = st.sampled_from(["", "model.", "language_model.model.", "model.language_model."])
folders = st.sampled_from([PACKED, UNPACKED]).flatmap(
    lambda own: st.lists(st.sampled_from(own * 4 + ANY_VERSION), max_size=8)
)


@seeded
@given(folders, prefixes, prefixes, st.booleans())
def test_describing_and_then_parsing_gives_the_formats_back(formats, described_as, stored_as, rotated):
    layouts = [form.layout(32, 64) if form else {"weight": ((32, 64), F32)} for form in formats]
    tagged = {f"{described_as}layers.{i}.up.{leaf}": formats[i] for i, layout in enumerate(layouts) for leaf in layout}
    description = Description.parse(json.loads(json.dumps(describe(tagged, rotated))))
    assert description.rotated == rotated
    for index, layout in enumerate(layouts):
        headers = {leaf: StoredTensor(leaf, *header, None) for leaf, header in layout.items()}
        assert description.format_of([f"{stored_as}layers.{index}.up"], headers, 64) == formats[index]


LEAVES = ["weight", "weight_scale", "weight_scale_second", "scale_bias", "deq_scale", "quant_type", "heads_rotation"]
words = st.sampled_from(["version", "optional", "quarot", "rotation_map", "global_rotation", "group_size", "1.0.0"])
keys = words | st.builds("{}a.{}".format, prefixes, st.sampled_from(LEAVES)) | st.text(max_size=4)
atoms = st.sampled_from(TAGS) | words | st.none() | st.booleans() | st.integers() | st.text(max_size=4)
values = st.recursive(atoms, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner), max_leaves=5)
shapes = st.lists(st.integers(0, 70), max_size=3).map(tuple)
any_header = st.builds(StoredTensor, st.just(""), shapes, st.sampled_from([F32, torch.int8, torch.int64]), st.none())


@seeded
@given(
    st.dictionaries(keys, st.sampled_from(TAGS) | values, max_size=5),
    st.dictionaries(st.sampled_from(LEAVES), any_header),
)
def test_any_json_is_refused_or_gives_a_known_format(entries, headers):
    try:
        description = Description.parse(entries)
    except ValueError:
        return
    assert set(description.tags.values()) <= set(TAGS)
    assert isinstance(description.rotation_file, str | None)
    if form := description.format_of(["a"], headers, 64):
        assert form.tag == description.tag_of("a.weight")
        layout = form.layout(32, 64)
        ones = {leaf: torch.ones(shape, dtype=dtype) for leaf, (shape, dtype) in layout.items()}
        assert form.expand(ones, 64, F32).shape == (32, 64)


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        *[("a.weight", tag) for tag in ("W4A4_FLATQUANT_DYNAMIC", "W4A4_SVD", "W4A4_MXFP4_DUALSCALE", "W8A16")],
        *[(name, "FLOAT") for name in ("a.heads_rotation", "a.kronecker_rotation_m", "a.div.mul_scale")],
    ],
)
def test_what_needs_other_arithmetic_is_refused_by_name(name, tag):
    with pytest.raises(ValueError, match=name if tag == "FLOAT" else f"{name} has the tag '{tag}'"):
        Description.parse({name: tag})
