"""What an analysis works with: a model, of which one at a time is in memory, and a run folder."""

import gc
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dialoc.running.settings import ChatSettings, ModelSettings

if TYPE_CHECKING:
    from dialoc.models import HookedModel
    from dialoc.models.encoders import Encoder
    from dialoc.models.sources import ModelSource
    from dialoc.results import Run

_in_memory: dict[tuple[Any, ...], "HookedModel"] = {}


def release_model() -> None:
    if _in_memory:
        import torch

        _in_memory.clear()
        gc.collect()
        torch.cuda.empty_cache()


@dataclass
class Context:
    settings: ModelSettings
    source: "ModelSource"  # all that is known of the model without its weights
    run: "Run" = field(init=False)  # set once the checks have passed

    @property
    def chats(self) -> bool:
        return isinstance(self.settings, ChatSettings) and self.settings.chat

    def encoder(self, tokenizer: Any = None) -> "Encoder":
        """How the run's texts go into the model. It needs no weights."""
        from dialoc.models.encoders import ChatEncoder, Encoder

        tokenizer = self.source.tokenizer() if tokenizer is None else tokenizer
        return ChatEncoder(tokenizer, **self.settings.pick("system", "reply")) if self.chats else Encoder(tokenizer)

    def model(self, source: "ModelSource | None" = None) -> "HookedModel":
        """Loads the run's model, or another `source`, unless it is the one in memory."""
        from dialoc.models.loading import open_source
        from dialoc.models.tokens import leading_tokens

        wanted, settings = source or self.source, self.settings
        place = (wanted.device, wanted.device_map, wanted.remote)
        key = (wanted.location, wanted.revision, wanted.dtype, place, settings.backend, settings.batch_tokens)
        if key not in _in_memory:
            release_model()
            _in_memory[key] = open_source(wanted, settings.backend, settings.batch_tokens)
            _in_memory[key].memo = {}
        model = _in_memory[key]
        model.encoder = self.encoder(model.tokenizer)  # a study's runs share the model
        if self.chats:
            self.run.record["chat"] = model.encoder.shown("{text}")
        if wanted is self.source:
            self.run.record["model"] |= {
                "arithmetic": model.arithmetic,
                "adds_bos": bool(leading_tokens(model.tokenizer)),
            }
        return model
