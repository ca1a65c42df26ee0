"""Opening an SAE, and what its metadata says about the activations that it takes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from sae_lens import SAE
from torch import Tensor

from dialoc.activations.stream import TokenStream
from dialoc.errors import DialocError, first_line
from dialoc.models import HookedModel
from dialoc.models.tokens import leading_tokens
from dialoc.signature import Signature

_WEIGHT_PROCESSING = ("center_writing_weights", "fold_value_biases", "refactor_factored_attn_matrices")


def load(name: str | Path, *, device: str = "cpu", any_model: bool = False) -> Any:
    """Opens an SAELens `SAE`.

    Args:
        name: A folder, or a pretrained release as `RELEASE:SAE_ID`.
        device: "cpu", "cuda", "cuda:N" or "mps".
        any_model: Allows its use on another model than the one that it was trained on, such as a fine-tuned descendant.
    """
    release, colon, sae_id = str(name).partition(":")
    if not (Path(name, "cfg.json").is_file() or colon):
        raise DialocError(f"{name} is not an SAE: give a folder with a cfg.json, or RELEASE:SAE_ID of SAELens.")
    try:
        if Path(name).is_dir():
            sae = SAE.load_from_disk(name, dtype="float32").to(device)
        else:
            sae = SAE.from_pretrained(release, sae_id).to(device)
    except Exception as error:  # SAELens and the hub raise many unrelated kinds
        raise DialocError(f"Cannot load the SAE {name}: {first_line(error)[:300]}") from error
    if not sae.cfg.metadata.hook_name:
        raise DialocError(f"The SAE {name} does not say which hook point it is for: its metadata has no hook_name.")
    check_usable(sae)
    sae.any_model = any_model
    sae.turn_off_forward_pass_hook_z_reshaping()  # dialoc lays the heads side by side itself
    return sae.eval().requires_grad_(False)


def check_usable(sae: Any, model: HookedModel | None = None) -> None:
    """Refuses an SAE that was trained on other activations than those which dialoc would give it."""
    about = sae.cfg.metadata
    preparation = about.model_from_pretrained_kwargs or {}
    if about.hook_name_out not in (None, about.hook_name):
        raise DialocError(
            f"This SAE is a transcoder: its hook_name_out is {about.hook_name_out}, so it does not reconstruct "
            f"its input, {about.hook_name}. dialoc takes autoencoders only."
        )
    if about.hook_head_index is not None:
        raise DialocError(f"This SAE is for one head (hook_head_index {about.hook_head_index}). dialoc gives it all.")
    if changes := [name for name in _WEIGHT_PROCESSING if preparation.get(name)]:
        raise DialocError(
            f"This SAE was trained on a model with {' and '.join(changes)}, which changes the activations. "
            "dialoc runs the weights as they are."
        )
    if model is None:
        return
    trained_on = Signature(**about.signature) if about.signature else Signature(about.model_name or "")
    if not (getattr(sae, "any_model", False) or trained_on.matches(model.signature)):
        raise DialocError(
            f"This SAE was trained on {trained_on.name or 'a model'}, and {model.name} is not known to have those "
            "weights. If that is meant, as for a fine-tuned descendant, pass --any-model, or load it with any_model."
        )
    # SAELens gives most releases `prepend_bos`, even those of a model such as Qwen, which has no BOS to prepend.
    has_bos = model.tokenizer.bos_token is not None or leading_tokens(model.tokenizer)
    if has_bos and about.prepend_bos not in (None, bool(leading_tokens(model.tokenizer))):
        trained, does = ("with", "adds none") if about.prepend_bos else ("without", "adds one")
        raise DialocError(
            f"This SAE was trained {trained} a BOS token (prepend_bos), and this model's tokenizer {does}. "
            "To use it all the same, set sae.cfg.metadata.prepend_bos = None in Python."
        )


def check_width(sae: Any, width: int) -> None:
    if sae.cfg.d_in != width:
        raise DialocError(
            f"The SAE takes width {sae.cfg.d_in}, but {sae.cfg.metadata.hook_name} has width {width} in this model. "
            f"It was trained on {sae.cfg.metadata.model_name or 'another model'}."
        )


def takes_every_token(sae: Any) -> bool:
    """Only the paper's recipe trains on first tokens and norm outliers."""
    return bool(sae.cfg.metadata.every_token)


def takes_means(sae: Any) -> bool:
    return sae.cfg.metadata.pooling == "mean"


def stream_for(model: HookedModel, sae: Any, texts: Sequence[str], store: bool) -> TokenStream:
    check_usable(sae, model)
    stream = TokenStream(model, texts, sae.cfg.metadata.hook_name, store=store)
    check_width(sae, stream[texts[0]][0].shape[1])
    return stream


@torch.no_grad()
def encode(sae: Any, rows: Float[Tensor, "row width"]) -> Float[Tensor, "row feature"]:
    return sae.encode(rows.to(sae.device)).cpu()
