"""The parts of `placebo.py`: a made-up language, and a trial for each claim."""
