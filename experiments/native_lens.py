"""dialoc's hooks in TransformerLens's own calls. Usage: python experiments/native_lens.py [MODEL]"""

import sys

import torch

import dialoc
from dialoc import hooks

model = dialoc.load_model(sys.argv[1] if len(sys.argv) > 1 else "smollm2-135m", backend="lens")
bridge = model.native  # a TransformerBridge
pair = dialoc.load_contrast("d2")[0]
# Pass ids: the bridge's own tokenizer may add a BOS token that the model does not expect.
a, b = (torch.tensor([ids], device=model.device) for ids in model.tokenize([pair.text_a, pair.text_b]))

logits_b, cache = bridge.run_with_cache(b)
log_p_b = logits_b[0, -1].log_softmax(-1)
for layer in range(model.n_layers):
    patch = hooks.patch(cache[f"blocks.{layer}.hook_resid_post"][0, -1], layer, positions="last")
    log_p = bridge.run_with_hooks(a, fwd_hooks=[patch])[0, -1].log_softmax(-1)
    print(f"layer {layer}: KL to side b {(log_p.exp() * (log_p - log_p_b)).sum():.4f}")
