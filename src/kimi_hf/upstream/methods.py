"""The private methods of other libraries that kimi-hf calls or overrides, for want of a public hook.

`Generation.prefill.of(model)` is the bound method. As a decorator, `Generation.prefill` overrides it with a function
whose second argument is the method that it replaces.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .versions import check_signatures

Stock = Callable[..., Any]  # the method that an override replaces, bound


@dataclass(frozen=True)
class Method:
    name: str
    parameters: str  # as the library has them, which a test holds it to. After "..." they are passed on unread.

    def of(self, instance: object) -> Any:
        return getattr(instance, self.name)

    def __call__(self, function: Callable[..., Any]) -> Any:
        return _Override(self.name, function, lambda method: method)

    def on_class(self, function: Callable[..., Any]) -> Any:
        """Overrides a class method or a static one. The function's first argument is the class."""
        return _Override(self.name, function, classmethod)


@dataclass(frozen=True)
class _Override:
    name: str
    function: Callable[..., Any]
    bind: Callable[[Any], Any]

    def __set_name__(self, owner: type, own_name: str) -> None:
        name, function = self.name, self.function

        @functools.wraps(function)
        def method(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            return function(instance, getattr(super(owner, instance), name), *args, **kwargs)

        # `generate` reads the signature.
        first, _, *others = (signature := inspect.signature(function)).parameters.values()
        method.__signature__ = signature.replace(parameters=[first, *others])  # type: ignore[attr-defined]
        delattr(owner, own_name)
        setattr(owner, name, self.bind(method))


_LOOP = "input_ids logits_processor stopping_criteria generation_config synced_gpus"


class Generation:
    owner = "transformers.GenerationMixin"
    prepare_config = Method("_prepare_generation_config", "generation_config kwargs")
    prepare_inputs = Method("_prepare_model_inputs", "inputs bos_token_id model_kwargs")
    encode_media = Method(
        "_maybe_prepare_encoder_kwargs_for_generation", "inputs_tensor model_kwargs model_input_name generation_config"
    )
    prepare_tokens = Method("_prepare_special_tokens", "generation_config kwargs_has_attention_mask device batch_size")
    logits_processors = Method(
        "_get_logits_processor",
        "generation_config input_ids_seq_length encoder_input_ids prefix_allowed_tokens_fn logits_processor device "
        "model_kwargs negative_prompt_ids negative_prompt_attention_mask",
    )
    validate_mode = Method("_validate_generation_mode", "generation_mode generation_config generation_mode_kwargs")
    validate_kwargs = Method("_validate_model_kwargs", "model_kwargs")
    may_compile = Method("_valid_auto_compile_criteria", "model_kwargs generation_config")
    prefill = Method("_prefill", "input_ids generation_config model_kwargs is_first_iteration")
    sample = Method("_sample", f"{_LOOP} streamer model_kwargs")
    beam_search = Method("_beam_search", f"{_LOOP} model_kwargs")
    assisted_decoding = Method(
        "_assisted_decoding",
        f"{_LOOP} streamer inputs_tensor assistant_model assistant_tokenizer tokenizer model_kwargs",
    )
    candidate_generator = Method(
        "_get_candidate_generator",
        "generation_config input_ids inputs_tensor logits_processor model_kwargs assistant_model target_tokenizer "
        "assistant_tokenizer",
    )
    update_kwargs = Method(
        "_update_model_kwargs_for_generation", "outputs model_kwargs is_encoder_decoder num_new_tokens"
    )


class Model:
    owner = "transformers.PreTrainedModel"
    from_config = Method("_from_config", "config kwargs")
    dtype_plan = Method("_get_dtype_plan", "dtype")
    load_weights = Method("_load_pretrained_model", "model state_dict checkpoint_files load_config expected_keys")
    load_distributed = Method(
        "_load_and_finalize_distributed_pretrained_model", "distributed_checkpoint_dir device_map device_mesh"
    )
    set_checkpointing = Method("_set_gradient_checkpointing", "enable gradient_checkpointing_func every_n_layers")
    takes_experts_implementation = Method("_can_set_experts_implementation", "")
    choose_attention = Method(
        "_check_and_adjust_attn_implementation", "attn_implementation is_init_check allow_all_kernels"
    )
    file_times = Method("_get_files_timestamps", "working_dir")
    upload_files = Method(
        "_upload_modified_files",
        "working_dir repo_id files_timestamps commit_message token create_pr revision commit_description",
    )


class Config:
    owner = "transformers.PreTrainedConfig"
    read_file = Method("_dict_from_json_file", "json_file")
    decode_floats = Method("_decode_special_floats", "obj")


class Training:
    owner = "transformers.Trainer"
    run_epoch = Method(
        "_run_epoch",
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval start_time "
        "resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
    )
    load_checkpoint = Method("_load_from_checkpoint", "resume_from_checkpoint model")
    load_best = Method("_load_best_model", "")
    save_optimizer = Method("_save_optimizer_and_scheduler", "output_dir")
    load_optimizer = Method("_load_optimizer_and_scheduler", "checkpoint")
    save_random_state = Method("_save_rng_state", "output_dir")


class SupervisedTraining:
    owner = "trl.SFTTrainer"
    choose_columns = Method("_set_signature_columns_if_needed", "")  # DPOTrainer and KTOTrainer have it too
    prepare_data = Method("_prepare_dataset", "dataset processing_class args packing formatting_func dataset_name")


class PreferenceTraining:
    owner = "trl.DPOTrainer"  # and KTOTrainer
    send_telemetry = Method("_send_telemetry", "")  # GRPOTrainer has it too
    prepare_data = Method("_prepare_dataset", "dataset processing_class args dataset_name")


class GroupTraining:
    owner = "trl.GRPOTrainer"
    generate_and_score = Method("_generate_and_score_completions", "inputs")
    generate = Method("_generate", "prompts")  # RLOOTrainer has it too
    calculate_rewards = Method("_calculate_rewards", "inputs prompts completions completion_ids_list")
    log_metric = Method("_log_metric", "name value")
    log_probabilities = Method("_get_per_token_logps_and_entropies", "model ...")


class TrlData:
    owner = "trl.data_utils"
    tokenize = Method("_tokenize", "processing_class input apply_chat_template_kwargs")


class Processing:
    owner = "transformers.ProcessorMixin"
    load_parts = Method("_resolve_subprocessors", "pretrained_model_name_or_path processor_dict kwargs")
    choose_template = Method("_resolve_chat_template", "chat_template")
    find_media = Method(
        "_multimodal_inputs_from_conversations", "conversations audio_loading_params load_audio_from_video"
    )
    images = Method("_process_images", "images kwargs")
    videos = Method("_process_videos", "videos kwargs")
    audio = Method("_process_audio", "audio kwargs")


class ImageProcessing:
    owner = "transformers.image_processing_utils.BaseImageProcessor"
    prepare_images = Method("_prepare_image_like_inputs", "images args expected_ndims kwargs")
    with_defaults = Method("_merge_and_standardize_kwargs", "kwargs")
    set_attributes = Method("_set_attributes", "kwargs")


class SoundProcessing:
    owner = "transformers.models.dots3_note.feature_extraction_dots3_note.Dots3NoteFeatureExtractor"
    spectra = Method("_torch_extract_fbank_features", "waveform device")


class Tokenizing:
    owner = "transformers.TokenizersBackend"
    from_tiktoken = Method("_convert_from_tiktoken", "vocab_file local_kwargs")
    encode = Method(
        "_encode_plus",
        "text text_pair add_special_tokens padding_strategy truncation_strategy max_length stride is_split_into_words "
        "pad_to_multiple_of padding_side return_tensors return_token_type_ids return_attention_mask "
        "return_overflowing_tokens return_special_tokens_mask return_offsets_mapping return_length verbose "
        "split_special_tokens kwargs",
    )
    decode = Method("_decode", "token_ids skip_special_tokens clean_up_tokenization_spaces kwargs")


class Pipeline:
    owner = "transformers.ImageTextToTextPipeline"
    sort_options = Method(
        "_sanitize_parameters",
        "max_new_tokens generate_kwargs timeout return_full_text return_tensors return_type "
        "clean_up_tokenization_spaces stop_sequence continue_final_message skip_special_tokens processor_kwargs kwargs",
    )


class Lora:
    owner = "peft.tuners.lora.LoraLayer"
    features = Method("_get_in_out_features", "module")
    device_and_dtype = Method("_get_base_layer_device_and_dtype", "base_layer")
    cast_input = Method("_cast_input_dtype", "x dtype")


class LoraSettings:
    owner = "peft.LoraConfig"
    register_layers = Method("_register_custom_module", "mapping")


class Module:
    owner = "torch.nn.Module"
    convert = Method("_apply", "fn recurse")


def check_transformers(*groups: Any) -> None:
    """Refuses a newer transformers than is tested, if any of these groups' methods differs in it."""
    members = ((group.owner, member) for group in groups for _, member in inspect.getmembers(group))
    check_signatures((owner, x.name, x.parameters) for owner, x in members if isinstance(x, Method))


# Not Trainer's, which a model that only runs has no use for.
check_transformers(Generation, Model, Config, Processing, ImageProcessing, SoundProcessing, Tokenizing, Pipeline)
