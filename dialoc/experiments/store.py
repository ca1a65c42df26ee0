"""`dialoc store {list,clear}`"""

import shutil
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tyro.conf import Positional

from dialoc.errors import check_choice
from dialoc.running import command, console


@dataclass(frozen=True)
class Settings:
    """Lists or clears the activation store, which lies under DIALOC_CACHE or the user's cache folder."""

    action: Positional[Literal["list", "clear"]] = "list"
    model: str | None = None
    """Only this model's activations, by the name that `list` shows."""


def run(settings: Settings) -> None:
    import pandas as pd

    from dialoc.activations import store

    shelves = store.shelves()
    if settings.model:
        check_choice("stored model", settings.model, {shelf["model"] for shelf in shelves})
        shelves = [shelf for shelf in shelves if shelf["model"] == settings.model]
    size = f"{sum(shelf['bytes'] for shelf in shelves) / 2**20:,.1f} MiB"
    if settings.action == "clear":
        for shelf in shelves:
            shutil.rmtree(shelf["folder"], ignore_errors=True)
        console.out.print(f"Removed {size} from {store.root()}.")
        return
    rows = [
        {name: shelf[name] for name in ("model", "dtype", "pooling", "entries")}
        | {"weights": shelf["weights"][:8], "hook points": len(shelf["points"]), "MiB": shelf["bytes"] / 2**20}
        for shelf in shelves
    ]
    if rows:
        console.show_table(pd.DataFrame(rows))
    console.out.print(f"{size} in {store.root()}")


main = partial(command.execute, "store", Settings, run)

if __name__ == "__main__":
    main()
