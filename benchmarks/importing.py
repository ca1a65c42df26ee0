"""How long `dialoc contrasts import` takes, start-up included, as the file grows."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import dialoc

d1 = dialoc.load_contrast("d1")
writers = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}
with tempfile.TemporaryDirectory() as folder:
    for suffix, write in writers.items():
        seconds = {}
        for size in (25_000, 100_000):
            rows = [(f'{d1[n % 200].text_a} "{n}"', f"{d1[n % 200].text_b} {n}") for n in range(size)]
            write(pd.DataFrame(rows, columns=["text_a", "text_b"]), path := Path(folder, f"in.{suffix}"))
            command = [
                "-m",
                "dialoc",
                "contrasts",
                "import",
                path,
                "--out",
                f"{folder}/out.jsonl",
                "--overwrite",
            ]
            start = time.perf_counter()
            subprocess.run([sys.executable, *command], check=True, capture_output=True)
            seconds[size] = round(time.perf_counter() - start, 2)
        print(suffix, json.dumps(seconds), f"4x the pairs: {seconds[100_000] / seconds[25_000]:.1f}x the time")
