"""Where sentences come from: published corpora, the hub, Apertium and chat models."""
