"""The commands. Each module imports torch only when it runs, so that `--help` is quick."""

from dialoc.lazy import keep_old_paths

keep_old_paths(
    __name__, "dialoc.running", ["console", "driver", "menu", "progress", "settings", "study_file", "translation"]
)
