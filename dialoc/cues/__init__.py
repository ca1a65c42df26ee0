"""The cued choice, and the test of `follows cue` on which several analyses rest."""
