"""A made-up language with two varieties, and small models of it. Nothing in a word's letters shows its variety."""

import copy
from functools import cache
from itertools import product

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from dialoc import Contrast, HookedModel

_SYLLABLES = ["".join(letters) for letters in product("bdfgklmnprst", "aeiou")]
_WORDS = np.random.default_rng(0).choice(list(map("".join, product(_SYLLABLES, repeat=2))), 220, replace=False).tolist()
COMMON, FORMS = _WORDS[:60], list(zip(_WORDS[60:140], _WORDS[140:], strict=True))
_SHARE_OF_B = 0.2  # of the training texts


def sentence_pair(random: np.random.Generator, differences: int = 3) -> tuple[str, str]:
    """Eight words, of which some have a form for each variety."""
    words = [(word, word) for word in random.choice(COMMON, 8)]
    for place in random.choice(len(words), differences, replace=False):
        words[place] = FORMS[random.integers(len(FORMS))]
    return tuple(" ".join(side) + "." for side in zip(*words, strict=True))


def varieties(random: np.random.Generator, pairs: int, name: str = "pairs", differences: int = 3) -> Contrast:
    return Contrast(name, [sentence_pair(random, differences) for _ in range(pairs)])


def swapped_at_random(random: np.random.Generator, contrast: Contrast) -> Contrast:
    return contrast.with_pairs(pair.swapped() if random.integers(2) else pair for pair in contrast)


def unrelated(random: np.random.Generator, pairs: int, name: str = "pairs") -> Contrast:
    """Each side is any sentence of variety a."""
    return Contrast(name, [(sentence_pair(random)[0], sentence_pair(random)[0]) for _ in range(pairs)])


def garbled(random: np.random.Generator, texts: list[str], share: float) -> list[str]:
    """With about this share of the words replaced."""
    return [
        " ".join(random.choice(COMMON) if random.random() < share else word for word in text[:-1].split()) + "."
        for text in texts
    ]


@cache
def tokenizer() -> PreTrainedTokenizerFast:
    by_word = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<end>", "?", ".", *_WORDS])}, "?"))
    by_word.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=by_word, eos_token="<end>")


def llama(layers: int, spread: float) -> LlamaForCausalLM:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_hidden_layers": layers}
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer()), initializer_range=spread, eos_token_id=0, **sizes))


@cache
def trained_weights() -> LlamaForCausalLM:
    """It has read texts of three sentences that each keep to one variety, and seldom to b."""
    model, random = llama(3, 0.05), np.random.default_rng(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    pairs = [sentence_pair(random, random.integers(1, 5)) for _ in range(3000)]
    sentences = torch.tensor([tokenizer()(list(side))["input_ids"] for side in zip(*pairs, strict=True)])
    with torch.enable_grad():
        for _ in range(200):
            sides = (random.random((32, 1)) < _SHARE_OF_B).astype(int)
            texts = sentences[sides, random.integers(len(pairs), size=(32, 3))].flatten(1)
            texts = torch.nn.functional.pad(texts, (int(random.integers(2)), 0))  # with a start token, or without
            optimizer.zero_grad()
            model(texts, labels=texts).loss.backward()
            optimizer.step()
    return model


@cache
def trained() -> HookedModel:
    return HookedModel(copy.deepcopy(trained_weights()), tokenizer())


@cache
def untrained(layers: int = 3, idle: int = 0) -> HookedModel:
    """The attention of its first `idle` layers does nothing."""
    model = llama(layers, 0.15)
    for block in model.model.layers[:idle]:
        block.self_attn.o_proj.weight.data.zero_()
    return HookedModel(model, tokenizer())
