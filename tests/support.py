"""Small random models, and slow obvious implementations in plain PyTorch to check dialoc against."""

import copy
import functools
import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import dialoc

VOCAB = 600
_SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 2,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_SMALL),
    "qwen2": lambda: transformers.Qwen2Config(**_SMALL),
    "qwen3": lambda: transformers.Qwen3Config(**_SMALL, head_dim=16),
    "gemma3": lambda: transformers.Gemma3TextConfig(
        **_SMALL,
        head_dim=16,
        sliding_window=5,
        layer_types=["sliding_attention", "full_attention"] * 2,
        final_logit_softcapping=3.0,
    ),
    "cohere": lambda: transformers.CohereConfig(**_SMALL, logit_scale=0.5),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=VOCAB,
        n_embd=32,
        n_layer=4,
        n_head=4,
        initializer_range=0.15,
        bos_token_id=0,
        eos_token_id=0,
    ),
    # These two count distance in slots and not by position id, so forks are wrong for them.
    "neo": lambda: transformers.GPTNeoConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        num_layers=4,
        num_heads=4,
        attention_types=[[["global", "local"], 2]],
        window_size=5,
        initializer_range=0.15,
    ),
    "bloom": lambda: transformers.BloomConfig(
        vocab_size=VOCAB, hidden_size=32, n_layer=4, n_head=4, initializer_range=0.15
    ),
    # Their blocks add the branches in other ways: side by side, scaled, flattened, or before a norm.
    "neox": lambda: transformers.GPTNeoXConfig(**_SMALL | {"num_key_value_heads": 4}, use_parallel_residual=True),
    "granite": lambda: transformers.GraniteConfig(**_SMALL, residual_multiplier=0.3, logits_scaling=2.0),
    "opt": lambda: transformers.OPTConfig(
        **_SMALL | {"pad_token_id": 1}, ffn_dim=48, word_embed_proj_dim=32, init_std=0.15
    ),
    "opt-post-norm": lambda: transformers.OPTConfig(
        **_SMALL | {"pad_token_id": 1}, ffn_dim=48, word_embed_proj_dim=16, do_layer_norm_before=False, init_std=0.15
    ),
    "olmo": lambda: transformers.OlmoConfig(**_SMALL),  # its norms have no weights
    "gemma2": lambda: transformers.Gemma2Config(**_SMALL, head_dim=8, attn_logit_softcapping=0.2, sliding_window=5),
    "mixtral": lambda: transformers.MixtralConfig(**_SMALL, num_local_experts=4, sliding_window=5),
    # Hybrid models, with attention in layers 1 and 3.
    "lfm2": lambda: transformers.Lfm2Config(
        **_SMALL, layer_types=["conv", "full_attention"] * 2, block_auto_adjust_ff_dim=False
    ),
    "qwen3-next": lambda: transformers.Qwen3NextConfig(
        **_SMALL,
        **_LINEAR,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
    ),
    # Multimodal checkpoints.
    "gemma3-vision": lambda: transformers.Gemma3Config(
        text_config=_SMALL | {"head_dim": 16}, vision_config=_VISION, mm_tokens_per_image=4
    ),
    "qwen3.5-vision": lambda: transformers.Qwen3_5Config(
        text_config=_SMALL | _LINEAR,
        vision_config={"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32},
    ),
    "llama4-vision": lambda: transformers.Llama4Config(
        text_config=_SMALL
        | {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2, "attention_chunk_size": 8},
        vision_config=_VISION | {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8},
    ),
    "llava-vision": lambda: transformers.LlavaConfig(
        text_config=_SMALL | {"model_type": "llama"}, vision_config=_VISION | {"model_type": "clip_vision_model"}
    ),
}
ARCHITECTURES = ["llama", "qwen2", "qwen3", "gemma3", "cohere", "gpt2"]
BACKENDS = ["lens", "nnsight"]


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("DIALOC_TEST_EVERYTHING") else pytest.skip)(f"needs {what}")


def data(*parts):
    folder = Path(os.environ.get("DIALOC_TEST_DATA", "absent"))
    need(folder.is_dir(), "the corpora in DIALOC_TEST_DATA")
    return folder.joinpath(*parts)


def downloaded(alias):
    from dialoc.models.sources import resolve

    try:
        return resolve(alias, device="cpu", dtype="float32")
    except dialoc.DialocError as error:
        need(False, f"the model {alias}: {error}")


@functools.cache
def pretrained(alias):
    """A real model, loaded once for all tests."""
    downloaded(alias)
    return dialoc.load_model(alias, device="cpu", dtype="float32")


@functools.cache
def tokenizer(template="$A"):
    """`template` may put "<|endoftext|>" before the text, as a BOS, or after it."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    d1 = dialoc.load_contrast("d1")
    bpe.train_from_iterator(d1.texts_a + d1.texts_b, trainer)
    if template != "$A":
        bpe.post_processor = processors.TemplateProcessing(template, special_tokens=[("<|endoftext|>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|endoftext|>")


CHAT = (
    "{% for turn in messages %}<|endoftext|>{{ turn.role }}:\n{{ turn.content | trim }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


@functools.cache
def chat_tokenizer(template=CHAT):
    own = copy.deepcopy(tokenizer())
    own.chat_template = template
    return own


def chat_ids(text, system=None):
    """By Hugging Face's own route."""
    turns = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
    return chat_tokenizer().apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


@functools.cache
def chat_twins(backend="lens"):
    return dialoc.HookedModel(plain_model(), chat_tokenizer(), backend=backend), twins()[1]


def plain_logprob(model, prompt, answer):
    """The answer's tokens after the prompt's."""
    rows = plain_logits(model, prompt + answer).log_softmax(-1)[len(prompt) - 1 : -1]
    return float(rows[range(len(answer)), answer].sum())


def plain_model(architecture="llama", seed=0):
    torch.manual_seed(seed)
    loader = transformers.AutoModelForImageTextToText if "vision" in architecture else transformers.AutoModelForCausalLM
    model = loader.from_config(CONFIGS[architecture]()).eval()
    model.config.architectures = [type(model).__name__]
    for parameter in model.parameters():
        if parameter.ndim == 1:  # so that leaving out a norm's weight or a bias shows
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def save_model(folder, architecture="llama", seed=0, dtype=torch.float32, template="$A"):
    plain_model(architecture, seed).to(dtype).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


def stock_model(folder):
    """What Hugging Face alone makes of a folder, in float32."""
    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").requires_grad_(False)


@contextmanager
def scarce_memory():
    """As for a large model: a float32 copy of the weights is never worth its memory."""
    with mock.patch("dialoc.models.devices.total_memory", return_value=1):
        yield


@functools.cache
def twins(architecture="llama", backend="lens"):
    """A `HookedModel`, and a stock model with the same weights."""
    hooked = dialoc.HookedModel(plain_model(architecture), tokenizer(), backend=backend)
    return hooked, plain_model(architecture).requires_grad_(False)


def blocks(model):
    lists = (module for name, module in model.named_modules() if name.endswith((".layers", ".h")) and "vis" not in name)
    return next(lists)


@contextmanager
def torch_hook(model, layer, component, function):
    """`function` edits a [1, position, ...] activation in place, or looks at it."""
    block = blocks(model)[layer]
    attention = block.self_attn if hasattr(block, "self_attn") else getattr(block, "attn", None)

    def on_output(_, __, output):
        function(output[0] if isinstance(output, tuple) else output)

    def on_heads(_, args):
        function(args[0].unflatten(-1, (model.config.num_attention_heads, -1)))

    def on_neurons(_, args):
        function(args[0].view(1, -1, args[0].shape[-1]))  # OPT flattens the batch before its MLP

    if component == "head":
        (projection,) = (getattr(attention, n) for n in ("o_proj", "c_proj", "out_proj") if hasattr(attention, n))
        handle = projection.register_forward_pre_hook(on_heads)
    elif component == "neuron":
        mlp, names = getattr(block, "mlp", block), ("down_proj", "c_proj", "fc2", "dense_4h_to_h")
        (projection,) = (getattr(mlp, name) for name in names if hasattr(mlp, name))
        handle = projection.register_forward_pre_hook(on_neurons)
    elif component == "resid_pre":
        handle = block.register_forward_pre_hook(lambda _, args: on_output(None, None, args))
    else:
        modules = {"resid": block, "attn": attention, "mlp": getattr(block, "mlp", None)}
        if hasattr(block, "post_feedforward_layernorm"):
            modules |= {"attn": block.post_attention_layernorm, "mlp": block.post_feedforward_layernorm}
        handle = modules[component].register_forward_hook(on_output)
    with handle:
        yield


def plain_logits(model, ids):
    ids = tokenizer()(ids)["input_ids"] if isinstance(ids, str) else ids
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def plain_activations(model, ids, component="resid", layers=None):
    """[layer, position, ...], and the logits."""
    kept = []
    with ExitStack() as stack:
        for layer in layers or range(len(blocks(model))):
            stack.enter_context(torch_hook(model, layer, component, lambda x: kept.append(x[0].clone())))
        logits = plain_logits(model, ids)
    return torch.stack(kept), logits


def plain_patched(model, target, source, layers, component="resid", head=None):
    """Last-position logits of the target, the source, and the target patched at each layer."""
    values, source_logits = plain_activations(model, source, component, layers)
    part = () if head is None else (head,)
    rows = [plain_logits(model, target)[-1], source_logits[-1]]
    for index, layer in enumerate(layers):
        with torch_hook(model, layer, component, lambda x, at=index: x[0, -1, *part].copy_(values[at, -1, *part])):
            rows.append(plain_logits(model, target)[-1])
    return torch.stack(rows).double()


def plain_transfer(model, contrast, encode=None, layers=None, **site):
    curves = []
    for pair in contrast:
        a, b = ((encode or tokenizer())(text)["input_ids"] for text in (pair.text_a, pair.text_b))
        logits = plain_patched(model, a, b, layers or range(len(blocks(model))), **site)
        every = torch.distributions.Categorical(logits=logits)
        kl = torch.distributions.kl_divergence(every, torch.distributions.Categorical(logits=logits[1]))
        curves.append(1 - kl[2:] / kl[0])
    return np.stack(curves)


def contents(folder):
    """Every file under a folder."""
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def command(*arguments):
    from dialoc.__main__ import main

    main([str(argument) for argument in arguments])


def refused(capsys, *arguments):
    """The one-line message of a command that must fail."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        command(*arguments)
    assert stopped.value.code == 1
    (message,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    return message
