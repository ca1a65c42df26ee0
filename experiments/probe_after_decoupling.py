"""Probes a model before and after decoupling. Usage: python experiments/probe_after_decoupling.py [MODEL] [STEPS]"""

import sys

import dialoc
from dialoc import probes
from dialoc.decoupling import Recipe, Task, fine_tune

name = sys.argv[1] if len(sys.argv) > 1 else "smollm2-135m-base"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 30
task = Task.of(dialoc.load_corpus("d1"), test_pairs=60)
held_out = task.test.contrast("nob", "nno")

models = {"before": name}
for arm in ("baseline", "online"):  # the baseline shows what fine-tuning alone changes
    recipe = Recipe(arm=arm, penalty_weight=0.1, max_steps=steps, refresh_every=10, track_sentences=0)
    models[arm] = fine_tune(name, task, recipe, f"runs/probe-after-decoupling/{arm}")

for label, location in models.items():
    model = dialoc.load_model(location)
    acts, middle = dialoc.capture(model, held_out), model.n_layers // 2
    curves, gap = probes.linear_probe(acts), probes.direction(acts, middle).vector.norm()
    accuracy, words = curves["accuracy"][middle], curves["accuracy_words"][middle]
    print(f"{label}: accuracy {accuracy:.2f} (bag of words {words:.2f}), gap between the means {gap:.3f}")
