"""Loading a checkpoint as a plain Hugging Face model."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from dialoc import files
from dialoc.errors import DialocError, first_line
from dialoc.models import devices
from dialoc.models.naming import explaining
from dialoc.models.sources import DTYPES, ModelSource
from dialoc.models.widened import Widened, kept_narrow

_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_OF_QUANTISING = re.compile(r"(weight_scale|scale_weight|scales|qweight|qzeros|weight_packed|absmax|SCB)\w*$")


def check_fits(source: ModelSource, needed: int, remedy: str) -> None:
    free = devices.free_memory(source.device)
    if needed > free:
        raise DialocError(
            f"{source.name} needs {needed / 2**30:.1f} GiB, and {source.device} has "
            f"{free / 2**30:.1f} GiB of memory free. {remedy}"
        )


def _check_weights_fit(source: ModelSource, needed: int) -> None:
    remedies = ["a smaller model", "--device-map auto, which spreads it over the GPUs, RAM and disk"]
    if source.device.startswith("cuda"):
        remedies.insert(1, "--device cpu")
    if source.dtype == "float32" and needed >= 4 * source.n_parameters:
        halving = "--dtype bfloat16, which is not exact" if source.may_widen else "--dtype auto, which is as exact"
        remedies.insert(0, halving)
    check_fits(source, needed, f"Try {'; or '.join(remedies)}.")


def _safetensors_files(source: ModelSource) -> list[str]:
    if whole := source.file("model.safetensors"):
        return [whole]
    index = source.file("model.safetensors.index.json")
    names = sorted(set(files.read_json(Path(index))["weight_map"].values())) if index else []
    shards = {name: source.file(name) for name in names}
    if absent := [name for name, path in shards.items() if not path]:
        raise DialocError(f"{source.location} lacks its file {absent[0]}. Save or download the model again.")
    return [str(path) for path in shards.values()]


def stored_dtype(source: ModelSource) -> str:
    """The type of most of the checkpoint's numbers. A configuration may name another, or none."""
    if source.base:
        return stored_dtype(source.base)
    sizes = Counter[torch.dtype]({source.config.dtype or torch.float32: 1})  # pickles go by the configuration
    for path in _safetensors_files(source):
        for tensor in load_file(path).values():
            sizes[tensor.dtype] += tensor.numel()
    names = {dtype: name for name, dtype in DTYPES.items()}
    return next((names[dtype] for dtype, _ in sizes.most_common() if dtype in names), "float32")


def _as_stored(source: ModelSource, paths: list[str]) -> tuple[Any, dict[str, Any]]:
    """A float32 model over the files' own tensors, which stay mapped from the disk.

    Loading it in 16 bits would round the buffers that it computes, and any weight that is stored in float32.
    """
    tensors = {name: tensor for path in paths for name, tensor in load_file(path).items()}
    _check_weights_fit(source, sum(tensor.nbytes for tensor in tensors.values()))
    state = {name: kept_narrow(tensor) for name, tensor in tensors.items()}
    model, report = source.model_class.from_pretrained(
        None,
        config=source.config,
        state_dict=state,
        dtype=torch.float32,
        generation_config=source.generation_config(),
        output_loading_info=True,
    )
    model.name_or_path = model.config.name_or_path = source.location
    return model.to(source.device), report


def _converted(source: ModelSource) -> tuple[Any, dict[str, Any]]:
    placement: dict[str, Any] = {"device_map": None if source.device == "cpu" else source.device}
    if source.device_map:
        placement = {"device_map": source.device_map, "offload_folder": files.cache_folder("offload") / source.revision}
    else:
        _check_weights_fit(source, source.n_parameters * DTYPES[source.dtype].itemsize)
    # Or transformers asks the hub to open a public conversion request on a repository that has only pickles.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    return source.model_class.from_pretrained(
        source.location,
        config=source.config,
        dtype=DTYPES[source.dtype],
        use_safetensors=True if source.checkpoint.is_folder else None,
        output_loading_info=True,
        revision=source.checkpoint.commit,
        **placement,
    )


def _grow_vocabulary(model: Any, source: ModelSource, base: ModelSource, adapter_file: str) -> None:
    """An adapter with added tokens carries embeddings that are longer than its base's."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if module in ends]
    kinds = ("weight", "base_layer.weight", "modules_to_save.weight")
    keys = tuple(f".{name}.{kind}" for name in names for kind in kinds)
    with safe_open(adapter_file, "pt") as saved:
        sizes = [saved.get_slice(key).get_shape()[0] for key in saved.keys() if key.endswith(keys)]  # noqa: SIM118
    size = len(ends[0].weight)
    if sizes and sizes[0] != size:
        model.resize_token_embeddings(sizes[0], mean_resizing=False)
    elif not sizes and len(source.tokenizer()) > max(size, len(base.tokenizer())):  # Gemma 3's has one to spare
        raise DialocError(
            f"{source.location} adds tokens, but holds no embeddings for them. "
            "Save it again with save_embedding_layers=True."
        )


def _untie_if_adapted(model: Any) -> None:
    """Merging into one of two tied weights would change the other as well."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    if not any(hasattr(end, "base_layer") or hasattr(end, "modules_to_save") for end in ends):
        return
    for end in ends:
        layer = end.get_base_layer() if hasattr(end, "get_base_layer") else end
        if "weight" in layer._parameters:
            layer.weight = nn.Parameter(layer.weight.detach().clone())
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _adapted(model: Any, source: ModelSource, folder: Path) -> Any:
    """PEFT passes over a key that matches nothing, and leaves a layer that has no key as it was."""
    from peft import PeftConfig, PeftModel  # slow to import

    adapted = PeftModel(model, PeftConfig.from_pretrained(folder))
    report = adapted.load_adapter(folder, "default", torch_device="cpu")
    # PEFT saves a whole module that it trained a second time, under the names of its wrapper.
    unmatched = [key for key in report.unexpected_keys if not re.search(r"\.(modules_to_save|original_module)\.", key)]
    if unmatched or report.missing_keys:
        key = min(unmatched or report.missing_keys).replace(".default", "")
        problem = f"holds {key}, which matches nothing" if unmatched else f"lacks {key}"
        raise DialocError(f"The adapter {source.location} does not fit {model.name_or_path}: it {problem}.")
    return adapted


def _with_adapter(source: ModelSource, base: ModelSource) -> Any:
    adapter_file = source.file(_ADAPTER_WEIGHTS)
    if not adapter_file:
        raise DialocError(f"{source.location} has no {_ADAPTER_WEIGHTS}, and pickles are not loaded.")
    model = load_weights(base)
    with explaining(source.location), torch.no_grad():
        _grow_vocabulary(model, source, base, adapter_file)
        adapted = _adapted(model, source, Path(adapter_file).parent)
        # A merged weight no longer fits in 16 bits.
        merged = [layer.base_layer.weight for layer in model.modules() if hasattr(layer, "base_layer")]
        growth = sum(weight.nbytes for weight in merged if isinstance(weight, Widened))
        check_fits(
            source, growth, "That is for merging its adapter exactly. Try --device-map auto or --dtype bfloat16."
        )
        _untie_if_adapted(model)
        merged_model = adapted.merge_and_unload()
    merged_model.name_or_path = source.location  # it is no longer its base
    return merged_model


def _quantised(source: ModelSource, cause: str) -> DialocError:
    return DialocError(f"{source.location} is quantised, and {cause}. Use the model that it was made from.")


def _loaded(source: ModelSource) -> tuple[Any, dict[str, Any]]:
    paths = _safetensors_files(source) if source.widens else []
    try:
        with explaining(source.location):
            model, report = _as_stored(source, paths) if paths else _converted(source)
    except DialocError as error:
        if getattr(source.config, "quantization_config", None) and not isinstance(error.__cause__, OSError | None):
            raise _quantised(source, f"transformers cannot undo that here ({first_line(error.__cause__)})") from error
        raise
    if dropped := sorted(filter(_OF_QUANTISING.search, report["unexpected_keys"])):
        raise _quantised(source, f"transformers would leave out {dropped[0]}")
    return model, report


def load_weights(source: ModelSource) -> Any:
    """The plain Hugging Face model, with any adapter merged in."""
    source.checkpoint.check_unchanged()
    if source.base:
        return _with_adapter(source, source.base)
    if not source.device_map:
        _check_weights_fit(source, source.weight_bytes)  # before any download
    model, report = _loaded(source)
    if missing := sorted(report["missing_keys"]):
        raise DialocError(
            f"{source.location} lacks {len(missing)} of its weights, such as {missing[0]}, "
            "which would be left random. Save or download the model again."
        )
    return model
