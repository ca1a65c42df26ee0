"""`dialoc COMMAND ...`"""

from importlib import import_module

from dialoc.registry import analyses
from dialoc.running.command import run_analysis
from dialoc.running.menu import choose

_TOOLS = {
    "store": "list or clear stored activations",
    "contrasts": "build, import and audit contrast sets",
    "compare": "put runs side by side",
    "study": "run a grid of models, contrasts and analyses from one file",
    "report": "write runs up as one HTML page",
}


def main(arguments: list[str] | None = None) -> None:
    declared = analyses()
    purposes = {name: analysis.purpose for name, analysis in declared.items()}
    name, rest = choose("dialoc", purposes | _TOOLS, arguments)
    if name in declared:
        run_analysis(declared[name], rest)
    else:
        import_module(f"dialoc.experiments.{name}").main(rest)


if __name__ == "__main__":
    main()
