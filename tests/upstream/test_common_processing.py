"""transformers' common tests of tokenizers and processors, on K3's, with the toy's vocabulary."""

import unittest
from unittest import mock

from kimi_hf import KimiK3Processor, KimiK3Tokenizer
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.upstream.common_tests import common, skipping

tokenization, processing = common("test_tokenization_common"), common("test_processing_common")


NO_JINJA = "K3's chat format is code, since a Jinja template cannot keep text apart from control tokens"


@skipping({NO_JINJA: "test_chat_template* test_continue_final_message* test_jinja_*"})
class TestTokenizer(tokenization.TokenizerTesterMixin, unittest.TestCase):
    tokenizer_class, from_pretrained_id = KimiK3Tokenizer, str(MODEL_FOLDER)

    @classmethod
    def setUpClass(cls):
        sample = mock.mock_open(read_data=cls.integration_test_input_string)  # the archive has no fixtures
        with (
            mock.patch.object(tokenization, "open", sample, create=True),
            mock.patch.object(tokenization, "get_tests_dir"),
        ):
            super().setUpClass()


@skipping({"the vocabulary is a `tiktoken.model`, which cannot be trained anew": "test_training_new_tokenizer*"})
class TestBackend(tokenization.TokenizersBackendTesterMixin, unittest.TestCase):
    tokenizer_class = rust_tokenizer_class = KimiK3Tokenizer
    from_pretrained_id = str(MODEL_FOLDER)


@skipping(
    {
        NO_JINJA: "test_apply_chat_template_assistant_mask test_chat_template_jinja_kwargs "
        "test_chat_template_message_objects",
        "pixels are scaled as the model was trained, so `do_rescale` and `do_normalize` are refused": (
            "test_kwargs_overrides_default_subprocessor_kwargs_0_images test_save_load_pretrained_additional_features "
            "test_structured_kwargs_nested_from_dict_0_images test_subprocessor_defaults_preserved_by_kwargs_0_images "
            "test_unstructured_kwargs_0_images test_unstructured_kwargs_batched_0_images"
        ),
    }
)
class TestProcessor(processing.ProcessorTesterMixin, unittest.TestCase):
    processor_class, model_id = KimiK3Processor, str(MODEL_FOLDER)

    @staticmethod
    def does_processor_return_mm_offsets(*_):
        return False  # it lays out ids, and replaces no text
