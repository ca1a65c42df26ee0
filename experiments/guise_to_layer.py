"""From a matched-guise question to the layer that carries its answer: python guise_to_layer.py [MODEL] [PAIRS]"""

import sys

import dialoc
from dialoc import behaviour, hooks, patching

model = dialoc.load_model(sys.argv[1] if sys.argv[1:] else "gpt2")
pairs = dialoc.load_contrast("spelling")[: int(sys.argv[2]) if sys.argv[2:] else 60]
cities = ["Chicago", "London"]
templates = ['"{text}" The writer lives in', "{text} This was written in", 'Someone who writes "{text}" is from']

# Does the spelling change where the model thinks the writer lives?
guise = behaviour.task(model, pairs, choices=cities, template=templates)
print(*guise.findings()["sentence"], sep="\n")

# If so, which layer's attention brings that to the answer? The null patches from another American sentence.
question = {"answers": cities, "template": templates[0], "component": "attn"}
sweep = patching.answer_sweep(model, pairs, **question)
sweep = sweep.against(patching.answer_sweep(model, pairs, null=True, **question))
print(*sweep.findings()["sentence"], sep="\n")

# Does the difference go without it? These pairs chose the layer, so a real study would ask new ones.
layer = int(sweep.curves().nlargest(1, "transfer")["layer"].item())
with model.hooks(*(hooks.ablate_head(layer, head, positions="last") for head in range(model.n_heads))):
    ablated = behaviour.task(model, pairs, choices=cities, template=templates)
before, after = (own.summary().set_index(["template", "choice"]).loc["all", "London"] for own in (guise, ablated))
print(f"London gains {before.relative:.2f} nats, and {after.relative:.2f} with that layer's attention ablated.")
