"""Peak memory of training an SAE, capture included, as the text grows."""

import os
import tempfile
from dataclasses import dataclass

import tyro
from common import peak_memory

import dialoc
from dialoc import sae


@dataclass
class Settings:
    model: str = "smollm2-135m"
    layer: int = 0
    """An early layer keeps the capture short, and takes as much memory as any other."""
    texts: tuple[int, ...] = (1000, 10_000)


def main(settings: Settings) -> None:
    model, d1 = dialoc.load_model(settings.model), dialoc.load_contrast("d1")
    for count in settings.texts:
        texts = [f"{number} {d1[number % len(d1)].text_a}" for number in range(count)]
        with tempfile.TemporaryDirectory() as folder, peak_memory() as peak:
            sae.train(model, texts, f"blocks.{settings.layer}.hook_resid_post", folder, sae.Recipe(width=512, epochs=1))
        tokens = sum(map(len, model.tokenize(texts)))
        print(f"{tokens:,} tokens, {tokens * model.d_model * 4 / 2**30:.2f} GiB on disk: peak {peak.gib:.2f} GiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["DIALOC_CACHE"]:
        main(tyro.cli(Settings, description=__doc__))
