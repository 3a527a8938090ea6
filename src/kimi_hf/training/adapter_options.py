"""The options that say what a run trains: a new LoRA, a saved one, or the weights themselves."""

# ruff: noqa: RUF009 - `option` returns a field
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from ..checkpoint.files import Source, read_headers
from ..checkpoint.json_files import read_json_object
from ..experts.routed_experts import Experts
from ..experts.spec import MATRICES
from ..formats.packed_linear import PackedLinear
from ..parallel.adapters import check_adapter as check_distributable
from .adapters import check_adapter, linear_layers, prepare_lora
from .data_options import option
from .tables import digest_of

if TYPE_CHECKING:
    from peft import LoraConfig

LORA_OPTIONS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "use_rslora", "lora_vision", "lora_experts")
_LAYER_OF_EXPERTS = re.compile(r"\.layers\.(\d+)\..*\.experts\.")


@dataclass(kw_only=True)
class AdapterOptions:
    adapter: str | None = option(None, "a saved LoRA to go on from, with its own rank and targets")
    lora_rank: int = option(8, "of the adapters")
    lora_alpha: int | None = option(None, "default: twice the rank")
    lora_dropout: float = option(0.0, "does not apply to routed experts")
    lora_targets: list[str] | None = option(None, "such as: q_proj o_proj. Default: every linear module")
    use_rslora: bool = option(False, "divide alpha by the rank's square root, and not by the rank")
    lora_vision: bool = option(False, "adapt the vision tower and the projector too")
    lora_experts: str | None = option(None, 'adapt the routed experts of these layers too: "all", or "5,80-92"')
    full: bool = option(False, "train the weights themselves, apart from packed or offloaded experts")
    expand_experts: bool = option(False, "with --full: unpack the routed experts, and train them too")

    def _check_adapter_options(self) -> None:
        targets = {name.strip() for word in self.lora_targets or () for name in word.split(",")}
        self.lora_targets = sorted(targets - {"all", "all-linear"}) or None
        if self.lora_targets and targets & {"all", "all-linear"}:
            raise ValueError("--lora_targets takes `all`, or names, and not both")
        if self.full and (self.lora_vision or self.lora_experts or self.adapter):
            raise ValueError("--full takes no --lora_vision, --lora_experts or --adapter")
        if self.expand_experts and not self.full:
            raise ValueError("--expand_experts needs --full")
        for name in ("lora_rank", "lora_alpha"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"--{name} must be positive")
        if not 0 <= self.lora_dropout < 1:
            raise ValueError("--lora_dropout must be at least 0, and below 1")
        if targets & MATRICES.keys() and not self.lora_experts:
            raise ValueError("--lora_targets names a matrix of the routed experts. Give their layers: --lora_experts")

    def _check_against(self, outline: PreTrainedModel, ranks: int) -> None:
        """Raises if the adapter would not fit the model, which is on the meta device."""
        if self.adapter:
            from peft import PeftConfig

            check_adapter(outline, self.adapter)
            if ranks > 1:
                check_distributable(PeftConfig.from_pretrained(self.adapter))
            return
        left_alone = self._left_alone(outline)
        layers = [x for x in linear_layers(outline, PackedLinear) if not (left_alone and re.fullmatch(left_alone, x))]
        targets = [target for target in self.lora_targets or () if target not in MATRICES]
        for target in targets:
            if not any(f".{name}".endswith(f".{target}") for name in layers):
                kinds = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
                raise ValueError(f"--lora_targets has {target}, which is none of the linear modules: {kinds}")
        if self.lora_vision and targets:
            decoder = _decoder_name(outline)
            if not any(f".{x}".endswith(f".{y}") for x in layers if not x.startswith(decoder) for y in targets):
                raise ValueError("--lora_vision has no effect, since --lora_targets names none of the tower's modules")

    def _lora_config(self, model: PreTrainedModel) -> "LoraConfig":
        from peft import LoraConfig

        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=self.lora_rank,
            lora_alpha=self.lora_alpha or 2 * self.lora_rank,
            lora_dropout=self.lora_dropout,
            use_rslora=self.use_rslora,
            target_modules=self.lora_targets or "all-linear",
            exclude_modules=self._left_alone(model),
        )
        all_matrices = bool(self.lora_experts) and not MATRICES.keys() & (self.lora_targets or ())
        return prepare_lora(model, config, routed_experts=all_matrices)

    def _left_alone(self, model: PreTrainedModel) -> str | None:
        """Gives a pattern for the modules that get no adapter."""
        decoder = re.escape(_decoder_name(model))
        patterns = [] if self.lora_vision else [rf"(?!{decoder}\.).*"]
        if self.lora_experts not in (None, "all"):
            layers = "|".join(map(str, sorted(expert_layers(self.lora_experts, model, "--lora_experts"))))
            patterns.append(rf"{decoder}\.layers\.(?!(?:{layers})\.).*\.experts\..*")
        return "|".join(patterns) or None

    def _adapter_size(self, outline: PreTrainedModel) -> tuple[int, set[int], bool]:
        """Returns the rank, the layers whose routed experts are adapted, and whether the vision tower is trained."""
        if not self.adapter:
            layers = expert_layers(self.lora_experts, outline, "--lora_experts")
            return 0 if self.full else self.lora_rank, layers, self.full or self.lora_vision
        keys = read_headers(self._adapter_file(ADAPTER_SAFE_WEIGHTS_NAME))
        layers = {int(match[1]) for match in map(_LAYER_OF_EXPERTS.search, keys) if match}
        rank = read_json_object(self._adapter_file(ADAPTER_CONFIG_NAME))["r"]
        return rank, layers, any(re.search("vision|visual|projector", key) for key in keys)

    def _adapter_digest(self) -> str | None:
        return self.adapter and digest_of(self._adapter_file(ADAPTER_SAFE_WEIGHTS_NAME))

    def _adapter_file(self, name: str) -> Path:
        if (file := Source.of(str(self.adapter), {}).find(name)) is None:
            raise FileNotFoundError(f"--adapter {self.adapter} has no {name}")
        return file


def _decoder_name(model: PreTrainedModel) -> str:
    return next(name for name, module in model.named_modules() if module is model.get_decoder())


def expert_layers(text: str | None, model: PreTrainedModel, name: str) -> set[int]:
    """Gives the layers with routed experts that `text` names: "all", or runs like "5,80-92". `name` is for errors."""
    layers = enumerate(model.get_decoder().layers)
    sparse = {index for index, layer in layers if any(isinstance(module, Experts) for module in layer.modules())}
    if text is None or text == "all":
        return sparse if text else set()
    chosen: set[int] = set()
    for item in text.split(","):
        if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", item.strip())):
            raise ValueError(f'{name} is {text!r}; it must be "all", or layers such as "5,80-92"')
        first, last = int(match[1]), int(match[2] or match[1])
        if not first <= last < len(model.get_decoder().layers) or not (run := sparse & {*range(first, last + 1)}):
            raise ValueError(f"{name} has {item.strip()}, but the model has no such layers with routed experts")
        chosen |= run
    return chosen
