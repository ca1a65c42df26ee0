"""The commands. Each module imports torch only when it runs, so that `--help` is quick."""
