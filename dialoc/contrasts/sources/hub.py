"""Data sets on the Hugging Face hub, or in a folder of the same layout."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dialoc.errors import DialocError, check_choice, first_line


@contextmanager
def _explained(dataset: str) -> Iterator[None]:
    try:
        yield
    except DialocError:
        raise
    except Exception as error:  # datasets raises many unrelated kinds
        raise DialocError(
            f"Cannot read the data set {dataset}: {first_line(error)} "
            "Check its id and the network; a gated one needs `hf auth login`."
        ) from error


def hub_configs(dataset: str) -> list[str]:
    import datasets  # slow to import

    with _explained(dataset):
        return datasets.get_dataset_config_names(dataset)


def hub_rows(
    dataset: str, config: str | None, split: str, columns: Sequence[str], *, shuffle_seed: int | None = None
) -> Iterator[list[Any]]:
    """Streams the named columns. `translation.en` names a field inside a column."""
    import datasets  # slow to import

    def cell(row: Any, column: str) -> Any:
        for part in [column] if column in row else column.split("."):
            check_choice(f"column of {dataset}", part, row if isinstance(row, dict) else [])
            row = row[part]
        return row

    if config:
        check_choice(f"language or configuration of {dataset}", config, hub_configs(dataset))
    with _explained(dataset):
        rows = datasets.load_dataset(dataset, config, split=split, streaming=True)
        for row in rows if shuffle_seed is None else rows.shuffle(seed=shuffle_seed, buffer_size=10_000):
            yield [cell(row, column) for column in columns]
