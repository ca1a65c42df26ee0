"""A loss that pulls the varieties together. Usage: python experiments/consistency_loss.py [MODEL] [STEPS]"""

import sys

import torch

import dialoc
from dialoc.decoupling import Arm, Recipe, Task, compare_arms

name = sys.argv[1] if len(sys.argv) > 1 else "smollm2-135m-base"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 30
middle = f"blocks.{dialoc.load_model(name).n_layers // 2}.hook_resid_post"


def distance(seen):
    """For each example, how far the sentence lies from its translation. Shrinking them both would not lower it."""
    return 1 - torch.cosine_similarity(seen.mean(middle, "source"), seen.mean(middle, "target"))


consistency = Arm("consistency", distance, points=[middle], per="example")
task = Task.of(dialoc.load_corpus("d1"), train_pairs=120, test_pairs=20)
recipe = Recipe(penalty_share=1, max_steps=steps, learning_rate=5e-4, batch_size=4, accumulate=1, track_sentences=0)

# The baseline and a random direction at the same dose are trained too, each with every seed.
result = compare_arms(name, task, [consistency], recipe, "runs/consistency", seeds=[0, 1, 2])
print(*result.findings()["sentence"], sep="\n")
