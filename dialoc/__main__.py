"""`dialoc COMMAND ...`"""

from importlib import import_module

from dialoc.experiments.menu import choose

COMMANDS = {
    "patching": "find the layer at which a model commits to one side of a contrast",
    "probes": "cosine, CKA, logit lens and linear probes, beside their controls",
    "heads": "find the attention heads that carry a contrast",
    "geometry": "distances, codelengths and angles in a many-way corpus",
    "sae": "train a sparse autoencoder, and read the features that mark a side",
    "steering": "steer toward a variety, or erase it, and measure the cost",
    "decoupling": "fine-tune with and without subspace decoupling, and say whether it helps",
    "evaluate": "score any model's translations between varieties",
    "store": "list or clear stored activations",
    "contrasts": "build, import and audit contrast sets",
    "compare": "put runs side by side",
    "study": "run a grid of models, contrasts and analyses from one file",
    "report": "write runs up as one HTML page",
}


def main(arguments: list[str] | None = None) -> None:
    name, rest = choose("dialoc", COMMANDS, arguments)
    import_module(f"dialoc.experiments.{name}").main(rest)


if __name__ == "__main__":
    main()
