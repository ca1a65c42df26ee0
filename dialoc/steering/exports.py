"""Writes remedies in the formats of other tools."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from dialoc import files
from dialoc.contrasts.text import separator
from dialoc.direction import Direction
from dialoc.errors import DialocError
from dialoc.models.architecture import Architecture, walk
from dialoc.models.parts import Parts
from dialoc.models.sources import ModelSource, resolve
from dialoc.models.weights import load_weights, stored_dtype
from dialoc.signature import Signature
from dialoc.steering import lora
from dialoc.steering.cards import CARD, Measured, card
from dialoc.steering.wishes import check_unused

log = logging.getLogger(__name__)


def _lead(measured: Measured, source: ModelSource, folder: Path) -> None:
    lead = measured.remedy.lead
    (folder / "prompt.txt").write_bytes((lead + separator(lead, lead)).encode())


def _bias(measured: Measured, source: ModelSource, folder: Path) -> None:
    remedy = measured.remedy
    files.write_json(folder / "logit_bias.json", dict.fromkeys(remedy.tensors["tokens"].tolist(), remedy.strength))


def _vector(measured: Measured, source: ModelSource, folder: Path) -> None:
    import gguf

    remedy, (layer,) = measured.remedy, measured.remedy.layers
    vector = remedy.strength * remedy.tensors["vector"]
    Direction(vector, layer, "remedy", measured.finding.contrast, remedy.origin).save(folder / "direction.safetensors")
    if not layer:
        log.warning("llama.cpp cannot add a vector after block 0, so the export has no control-vector.gguf.")
        return
    writer = gguf.GGUFWriter(folder / "control-vector.gguf", "controlvector")
    writer.add_string("controlvector.model_hint", source.config.get_text_config().model_type)
    writer.add_int32("controlvector.layer_count", source.n_layers - 1)
    writer.add_tensor(f"direction.{layer}", vector.numpy())  # llama.cpp adds it to that block's output
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _heads(measured: Measured, source: ModelSource, folder: Path) -> None:
    options = {"device": "cpu", "dtype": stored_dtype(source), "trust_remote_code": source.trust_remote_code}
    remedy, model = measured.remedy, load_weights(resolve(source.checkpoint, **options))  # type: ignore[arg-type]
    architecture = Architecture.of(model)
    if remedy.origin and not remedy.origin.matches(Signature.of("", model, walk(model, architecture.blocks))):
        raise DialocError(f"The weights in {source.location} are not those that the remedy was measured on.")
    projections = Parts(model, architecture).projections
    for layer in remedy.layers:
        projection = projections[layer, "head"]
        by_input = (projection.weight.data if isinstance(projection, Conv1D) else projection.weight.data.T).clone()
        by_input.unflatten(0, (architecture.n_heads, -1))[remedy.heads_in(layer)] *= remedy.strength
        projection.weight.data = (by_input if isinstance(projection, Conv1D) else by_input.T).contiguous()
    model.save_pretrained(folder)


def _lora(measured: Measured, source: ModelSource, folder: Path) -> None:
    from peft import LoraConfig  # slow to import

    remedy = measured.remedy
    paths = sorted(name.removesuffix(lora.DOWN) for name in remedy.tensors if name.endswith(lora.DOWN))
    with torch.device("meta"):
        is_transposed = isinstance(walk(source.model_class._from_config(source.config), paths[0]), Conv1D)
    config = LoraConfig(
        r=lora.RANK,
        lora_alpha=lora.ALPHA,
        target_modules=paths,
        fan_in_fan_out=is_transposed,
        task_type="CAUSAL_LM",
        base_model_name_or_path=source.location,
        revision=source.checkpoint.commit,
        inference_mode=True,
    )
    config.save_pretrained(folder)
    scaled = {name: matrix * remedy.strength ** name.endswith(lora.UP) for name, matrix in remedy.tensors.items()}
    named = {f"base_model.model.{name}": matrix for name, matrix in scaled.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})


_WRITERS: dict[str, Callable[[Measured, ModelSource, Path], None]] = {
    "prompt": _lead,
    "examples": _lead,
    "bias": _bias,
    "vector": _vector,
    "heads": _heads,
    "lora": _lora,
}


def export(remedies: Sequence[Measured], folder: Path, trust_remote_code: bool = False) -> list[Path]:
    """A folder is there whole or not at all. One that holds the same export is left as it is."""
    if not remedies:
        log.warning("No remedy has a strength within the limit on bits, so nothing is exported.")
        return []
    if remedies[0].about["under_hooks"]:
        raise DialocError("These remedies were measured under hooks, which an export would lack.")
    name = remedies[0].about["model"]["name"]
    if "/" not in name and not Path(name).is_dir():
        raise DialocError("An export names its model. Save that with `save_pretrained`, and load it from its folder.")
    source = resolve(name, device="cpu", trust_remote_code=trust_remote_code)
    paths, missing = [folder / measured.remedy.kind for measured in remedies], []
    for measured, path in zip(remedies, paths, strict=True):
        content = card(measured, source.checkpoint).encode()
        if not ((path / CARD).is_file() and (path / CARD).read_bytes() == content):
            check_unused(path)
            missing.append((measured, path, content))
    for measured, path, content in missing:
        with files.atomic(path) as temporary:
            temporary.mkdir()
            _WRITERS[measured.remedy.kind](measured, source, temporary)
            source.tokenizer().save_pretrained(temporary)
            (temporary / CARD).write_bytes(content)
    return paths
