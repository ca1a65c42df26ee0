"""A KL between paired inputs, as a loss. Usage: python experiments/consistency_loss.py [MODEL] [STEPS]"""

import sys

import dialoc
from dialoc.decoupling import Arm, Recipe, Task, compare_arms

name = sys.argv[1] if len(sys.argv) > 1 else "smollm2-135m-base"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 30


def divergence(seen):
    """For each example, the KL between what the model predicts after the sentence and after its translation."""
    source, target = (seen.logits(side).log_softmax(dim=-1) for side in ("source", "target"))
    return (source.exp() * (source - target)).sum(dim=-1)


consistency = Arm("consistency", divergence, per="example")
task = Task.of(dialoc.load_corpus("d1"), train_pairs=120, test_pairs=20)
recipe = Recipe(penalty_share=1, max_steps=steps, learning_rate=5e-4, batch_size=4, accumulate=1, track_sentences=0)

# The baseline and a random direction at the same dose are trained too, each with every seed.
result = compare_arms(name, task, [consistency], recipe, "runs/consistency", seeds=[0, 1, 2])
print(*result.findings()["sentence"], sep="\n")
