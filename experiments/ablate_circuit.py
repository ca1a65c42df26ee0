"""What a model loses without its four leading heads: python ablate_circuit.py MODEL RUN_FOLDER CONTRAST"""

import math
import sys

import dialoc
from dialoc import behaviour, circuits

model, found, pairs = dialoc.load_model(sys.argv[1]), circuits.load(sys.argv[2]), dialoc.load_contrast(sys.argv[3])

# The pairs that did not choose the heads, and as ordinary text, those that are the same in both varieties.
held_out_ids = set(found.cases.query("held_out")["pair_id"])
held_out = pairs.with_pairs(pair for pair in pairs if pair.id in held_out_ids)
ordinary = [pair.text_a for pair in pairs if pair.text_a == pair.text_b][:200]
tokens = sum(map(len, model.tokenize(ordinary)))

ablations = {"nothing": [], "the top 4": found.top(4).ablate()}
ablations |= {f"4 at random, seed {seed}": found.random(4, seed=seed).ablate() for seed in range(3)}
for name, ablation in ablations.items():
    with model.hooks(*ablation):
        cue = behaviour.gap(model, held_out).preferences().iloc[0]
        bits = -sum(model.logprob(ordinary)) / math.log(2) / tokens
    print(f"Without {name}: shift {cue.gap:.2f} ({cue.gap_low:.2f} to {cue.gap_high:.2f}), {bits:.3f} bits a token")
