"""Writes remedies in the formats of other tools."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from dialoc import files
from dialoc.contrasts.text import separator
from dialoc.direction import Direction
from dialoc.errors import DialocError
from dialoc.models import HookedModel
from dialoc.models.architecture import Architecture, walk
from dialoc.models.naming import Checkpoint, locate
from dialoc.models.parts import Parts
from dialoc.models.sources import ModelSource, resolve
from dialoc.models.tokens import leading_tokens, start_tokens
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
        raise DialocError(f"The weights of {source.location} were changed in memory before the remedy was measured.")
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


def about_model(model: HookedModel) -> dict[str, Any]:
    """What an export needs to know. `frame` is the text around a prompt that the tokenizer does not add by itself."""
    frame = model.encoder.shown("\0").split("\0")
    if not (model.encoder.closing or leading_tokens(model.tokenizer)):
        frame[0] = model.tokenizer.decode(start_tokens(model.tokenizer))
    about = {"model": asdict(model.signature), "checkpoint": model.checkpoint and asdict(model.checkpoint)}
    return about | {"blocks": model.parts.blocks, "under_hooks": model.hooked, "frame": frame}


def _unchanged(recorded: dict[str, Any]) -> Checkpoint:
    """A hub's model is taken at the commit that was measured."""
    checkpoint = Checkpoint(**recorded | {"base": recorded["base"] and _unchanged(recorded["base"])})  # type: ignore[arg-type]
    if Path(checkpoint.location).is_absolute() and locate(checkpoint.location).revision != checkpoint.revision:
        raise DialocError(f"The files in {checkpoint.location} are not those that the remedies were measured on.")
    return checkpoint


def export(remedies: Sequence[Measured], folder: Path, trust_remote_code: bool = False) -> list[Path]:
    """A folder is there whole or not at all. One that holds the same export is left as it is."""
    if not remedies:
        log.warning("Every remedy was left out, so nothing is exported.")
        return []
    if remedies[0].about["under_hooks"]:
        raise DialocError("These remedies were measured under hooks, which an export would lack.")
    if not remedies[0].about["checkpoint"]:
        raise DialocError("An export names its model's files. Save it, and open that folder with `dialoc.load_model`.")
    source = resolve(_unchanged(remedies[0].about["checkpoint"]), device="cpu", trust_remote_code=trust_remote_code)
    paths, missing = [folder / measured.remedy.kind for measured in remedies], []
    for measured, path in zip(remedies, paths, strict=True):
        content = card(measured, source).encode()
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
