"""Composes dialoc's hooks with one's own. Usage: python experiments/compose_hooks.py [MODEL]"""

import sys

import dialoc
from dialoc import hooks, patching, probes

model = dialoc.load_model(sys.argv[1] if len(sys.argv) > 1 else "smollm2-135m")
train, test = dialoc.load_contrast("d2")[:40].split(0.25)
layer = model.n_layers // 2
english = probes.direction(dialoc.capture(model, train), layer)


@hooks.layout_aware
def halve_last(activation, hook):
    """Picks its positions with `select`, so it stays right, and fast, in padded and forked batches."""
    activation[hooks.select(activation, hook, "last")] *= 0.5


print("plain:", model.generate("Jeg vet", max_new_tokens=12))
seen = hooks.record(layer, positions="last")
with model.hooks(hooks.steer(english, strength=1.5), hooks.ablate_head(layer + 1, 0)):
    with model.hooks((f"blocks.{layer}.hook_mlp_out", halve_last), seen):
        print("steered:", model.generate("Jeg vet", max_new_tokens=12))
    print(patching.layer_sweep(model, test).commit_layers())  # only the outer two hooks are active here
print("along the direction, token by token:", seen.at(layer)[0] @ english.unit)
