"""A dialoc direction in a plain nnsight trace. Usage: python experiments/native_nnsight.py [LLAMA-STYLE MODEL]"""

import sys

import torch

import dialoc
from dialoc import hooks, probes

model = dialoc.load_model(sys.argv[1] if len(sys.argv) > 1 else "smollm2-135m", backend="nnsight")
layer = model.n_layers // 2
english = probes.direction(dialoc.capture(model, dialoc.load_contrast("d2")[:30]), layer)
prompt = "Jeg vet ikke"
traced = model.native  # an nnsight TransformersModel

with traced.trace(torch.tensor(model.tokenize([prompt]), device=model.device)):
    block = traced.model.layers[layer]
    block.output = block.output + 2 * english.vector.to(block.output)
    logits = traced.output.logits[0, -1].save()

print("next tokens:", [model.tokenizer.decode([token]) for token in logits.topk(5).indices.tolist()])
with model.hooks(hooks.steer(english, strength=2)):
    print(f"largest gap to dialoc's own hook: {(model.logits(prompt)[-1] - logits).abs().max():.4f}")
