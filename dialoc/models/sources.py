"""All that can be known of a model without its weights, and how they will be held."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import cached_file

from dialoc.errors import DialocError, check_choice
from dialoc.models import devices
from dialoc.models.naming import ALIASES as ALIASES, Checkpoint, arithmetic_of, explaining, locate

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
Remote = bool | Literal["local"]
# The share of a device's memory that `auto` spends on a float32 copy of the weights, which saves widening them.
# A CPU's memory is shared with all else, and there the copy gains least.
_COPY_SHARE_OF_CPU, _COPY_SHARE_OF_GPU = 1 / 3, 0.6


@dataclass(frozen=True)
class ModelSource:
    checkpoint: Checkpoint
    config: Any
    model_class: Any
    n_parameters: int
    device: str
    dtype: str  # of the arithmetic
    trust_remote_code: bool
    device_map: Any = None
    remote: Remote = False
    may_widen: bool = False  # whether 16-bit weights may stay as stored, and be widened for each use
    loader: str = "AutoModelForCausalLM"  # the class of transformers that opens it

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def location(self) -> str:
        return self.checkpoint.location

    @property
    def revision(self) -> str:
        return self.checkpoint.digest

    @property
    def base(self) -> "ModelSource | None":
        return replace(self, checkpoint=self.checkpoint.base) if self.checkpoint.base else None

    @property
    def n_layers(self) -> int:
        return self.config.get_text_config().num_hidden_layers

    @property
    def max_positions(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def widens(self) -> bool:
        """Whether to widen the weights for each use. The results are those of a float32 copy either way."""
        if not self.may_widen or getattr(self.config, "quantization_config", None):
            return False
        share = _COPY_SHARE_OF_GPU if self.device.startswith("cuda") else _COPY_SHARE_OF_CPU
        copy = 4 * self.n_parameters
        return copy > min(share * devices.total_memory(self.device), 0.8 * devices.free_memory(self.device))

    @property
    def weight_bytes(self) -> int:
        """Going by the configuration. One that names no dtype may well be of a 16-bit checkpoint."""
        stored = self.config.dtype or self.config.get_text_config().dtype or torch.bfloat16
        return self.n_parameters * (stored if self.widens else DTYPES[self.dtype]).itemsize

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.checkpoint.commit, "trust_remote_code": self.trust_remote_code}

    def file(self, name: str) -> str | None:
        """The path of one of the checkpoint's files, downloaded if need be; None if it has no such file."""
        with explaining(self.location):
            commit = self.checkpoint.commit
            return cached_file(self.location, name, revision=commit, _raise_exceptions_for_missing_entries=False)

    def generation_config(self) -> Any:
        if self.base:
            return self.base.generation_config()
        if not self.file("generation_config.json"):
            return GenerationConfig.from_model_config(self.config)
        with explaining(self.location):
            return GenerationConfig.from_pretrained(self.location, revision=self.checkpoint.commit)

    def tokenizer(self) -> Any:
        if self.base and not self.file("tokenizer_config.json"):
            return self.base.tokenizer()
        with explaining(self.location):
            tokenizer = AutoTokenizer.from_pretrained(self.location, config=self.config, **self.hub_options)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise DialocError(f"{self.location} has no tokenizer files. Save the tokenizer beside the model.")
        return tokenizer


def _auto_class(location: str, config: Any) -> Any:
    """The loader of a causal model. Of a multimodal one it loads the text model alone, where transformers can."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    multimodal = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    declared = config.architectures or []
    own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    generators = {each.__name__ for each in (causal, multimodal) if each}
    generates = any(name.endswith("ForCausalLM") or name in generators for name in declared)
    if config.is_encoder_decoder or not (own_code or generates or (generators and not declared)):
        raise DialocError(
            f"{location} is a {', '.join(declared) or config.model_type}, not a causal language model. "
            "Choose a decoder-only model, such as smollm2-135m."
        )
    return AutoModelForImageTextToText if multimodal and not (causal or own_code) else AutoModelForCausalLM


def resolve(
    name: str | Checkpoint,
    *,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    device_map: Any = None,
    remote: Remote = False,
) -> ModelSource:
    check_choice("dtype", dtype, ["auto", *DTYPES])
    device = "cpu" if remote else devices.pick_device(device)
    checkpoint = whole = name if isinstance(name, Checkpoint) else locate(str(name))
    if remote is True and (checkpoint.is_folder or checkpoint.base or device_map):
        raise DialocError(
            "NDIF runs its own copies of hub models, so --remote takes no folder, no adapter and no --device-map."
        )
    while whole.base:
        whole = whole.base
    with explaining(whole.location):
        config = AutoConfig.from_pretrained(whole.location, revision=whole.commit, trust_remote_code=trust_remote_code)
        auto_class = _auto_class(whole.location, config)
        with torch.device("meta"):
            skeleton = auto_class.from_config(config, trust_remote_code=trust_remote_code, dtype=config.dtype)
    # A multimodal checkpoint's text model has a configuration of its own.
    config = config.get_text_config() if type(skeleton.config) is not type(config) else config
    return ModelSource(
        checkpoint,
        config,
        type(skeleton),
        skeleton.num_parameters(),
        device,
        arithmetic_of(dtype, remote),
        trust_remote_code,
        device_map,
        remote,
        may_widen=dtype == "auto" and not (device_map or remote),
        loader=auto_class.__name__,
    )
