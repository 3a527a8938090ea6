import copy
import pickle

import pytest
import torch
from transformers import AddedToken, TextIteratorStreamer

from kimi_hf.models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from tests.processing.samples import HOSTILE, NUM_RANKS, reply_ids, write_vocabulary


@pytest.mark.parametrize("merges", [[], ["ab", "abc"]])
def test_special_ids_follow_any_number_of_ranks(tmp_path, merges):
    tokenizer = KimiK3Tokenizer(write_vocabulary(tmp_path / "tiktoken.model", merges))
    first = 256 + len(merges)
    text = f"[BOS]<|end_of_msg|><|media_pad|>[PAD]<|reserved_token_{first + 8}|>"
    assert tokenizer.encode(text) == [first, first + 2, first + 21, first + 255, first + 8]
    assert len(tokenizer) == tokenizer.vocab_size == len(tokenizer.get_vocab()) == first + 256


def test_default_names_and_flags_are_the_releases(release_folder, release_processor):
    bare, release = KimiK3Tokenizer(release_folder / "tiktoken.model"), release_processor.tokenizer
    assert repr(bare.added_tokens_decoder) == repr(release.added_tokens_decoder)
    assert sorted(bare.all_special_ids) == sorted(release.all_special_ids)


def test_skipping_special_tokens_keeps_the_tag_markers(tokenizer):
    ids = tokenizer.encode("[BOS]a<|open|>b<|sep|><|close|><|media_pad|><|end_of_msg|>[PAD]")
    assert tokenizer.decode(ids, skip_special_tokens=True) == "a<|open|>b<|sep|><|close|>"


def test_tokens_and_strings_round_trip(tokenizer):
    text = " the 月亮\n<|open|>"
    tokens = tokenizer.tokenize(text)
    assert tokenizer.convert_tokens_to_string(tokens) == text
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) == tokens
    assert tokenizer.convert_tokens_to_ids("no such token") == tokenizer.unk_token_id


def test_invalid_bytes_decode_to_the_replacement_character(tokenizer):
    assert tokenizer.decode(list("a月".encode()[:-1])) == "a\ufffd"


@pytest.mark.parametrize("index", [-100, NUM_RANKS + 256])
def test_id_outside_the_vocabulary(tokenizer, index):
    with pytest.raises(ValueError, match=f"{index} is outside the vocabulary"):
        tokenizer.decode([65, index])


def test_stock_streamer(tokenizer):
    text = "the moon, 月亮 🌙\nrises"
    streamer = TextIteratorStreamer(tokenizer, skip_special_tokens=True)
    for index in tokenizer.encode(text + "<|end_of_msg|>"):
        streamer.put(torch.tensor([index]))
    streamer.end()
    assert "".join(streamer) == text


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_encode_alike(tokenizer, duplicate):
    text = tokenizer.apply_chat_template([{"role": "user", "content": HOSTILE}], tokenize=False)
    assert duplicate(tokenizer).encode(duplicate(text)) == tokenizer.encode(text) != tokenizer.encode(str(text))


@pytest.mark.parametrize("special", [False, True])
def test_added_tokens_count_in_messages_unless_they_are_special(tokenizer, tmp_path, special):
    assert tokenizer.add_tokens(["<box>"], special_tokens=special) == 1
    assert tokenizer.encode("a<box>") == [97, NUM_RANKS + 256]
    assert tokenizer.decode([97, NUM_RANKS + 256]) == "a<box>"
    tokenizer.save_pretrained(tmp_path)
    answer = {"role": "assistant", "content": "a<box>"}
    for each in (tokenizer, type(tokenizer).from_pretrained(tmp_path)):
        _, reply = reply_ids(each, answer)
        assert (NUM_RANKS + 256 in reply) != special
        assert each.parse_response(reply) == answer


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: [b"version https://git-lfs.github.com/spec/v1"], "Git LFS pointer"),
        (lambda lines: [*lines[:3], b"oops", *lines[3:]], "line 4"),
        (lambda lines: lines[:260] + lines[261:], "no gaps"),
        (lambda lines: lines[:100], "byte 100 has none"),
    ],
)
def test_damaged_vocabulary(vocab_file, tmp_path, damage, message):
    (tmp_path / "tiktoken.model").write_bytes(b"\n".join(damage(vocab_file.read_bytes().splitlines())))
    with pytest.raises(ValueError, match=message):
        KimiK3Tokenizer.from_pretrained(tmp_path)


def test_vocabulary_saved_on_windows(tokenizer, vocab_file, tmp_path):
    (tmp_path / "tiktoken.model").write_bytes(b"\xef\xbb\xbf" + vocab_file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert KimiK3Tokenizer.from_pretrained(tmp_path).get_vocab() == tokenizer.get_vocab()


def test_missing_vocabulary(tmp_path):
    with pytest.raises(ValueError, match=r"no tiktoken\.model"):
        KimiK3Tokenizer.from_pretrained(tmp_path)


def test_settings_of_another_vocabulary(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    write_vocabulary(tmp_path / "tiktoken.model", merges=[])
    with pytest.raises(ValueError, match="do not belong together"):
        KimiK3Tokenizer.from_pretrained(tmp_path)


def test_settings_of_another_model(vocab_file):
    with pytest.raises(ValueError, match="not Kimi K3's"):
        KimiK3Tokenizer(vocab_file, added_tokens_decoder={NUM_RANKS + 2: AddedToken("<|im_end|>")})
