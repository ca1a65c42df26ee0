"""A model in which known heads and a known neuron carry the variety."""

import numpy as np
import torch
from placebos import language
from placebos.language import COMMON, FORMS

import dialoc

HEADS, NEURON = [(1, 2), (0, 3)], (2, 17)
WORDS = {"first": FORMS[:28], "second": FORMS[28:56], "apart": FORMS[56:], "overlapping": FORMS[1:31]}
ANSWERS = COMMON[:2]


def wired():
    """A head copies a mark from side b's words to the last token, where a neuron turns it into the second answer.

    One head reads the first 56 words, and another the rest. All else is noise.
    """
    model, number = language.llama(4, 0.05).requires_grad_(False), language.tokenizer().convert_tokens_to_ids
    blocks, embedding = model.model.layers, model.model.embed_tokens.weight
    embedding.mul_(20)[:, :5] = torch.tensor([0, 0, 0, 0, 2])  # two marks, their copy, the answer, and a constant
    for block in blocks:
        block.self_attn.o_proj.weight[:5] = block.mlp.down_proj.weight[:5] = 0
    for mark, ((layer, head), forms) in enumerate(zip(HEADS, [FORMS[:56], FORMS[56:]], strict=True)):
        embedding[number([b for _, b in forms]), mark] = 4
        attention = blocks[layer].self_attn
        attention.v_proj.weight[8 * head] = torch.eye(32)[mark]
        attention.o_proj.weight[2, 8 * head] = 3
    mlp = blocks[NEURON[0]].mlp
    mlp.gate_proj.weight[NEURON[1]], mlp.up_proj.weight[NEURON[1]] = torch.eye(32)[[4, 2]]
    mlp.down_proj.weight[:, NEURON[1]] = 0.5 * torch.eye(32)[3]
    model.lm_head.weight[:, :4] = 0
    model.lm_head.weight[number(ANSWERS[1]), 3] = 3
    return model


def pairs(name):
    random = np.random.default_rng(len(name))
    frames = [" ".join([*random.choice(COMMON, 2), "{}", *random.choice(COMMON, 3)]) + "." for _ in WORDS[name]]
    return dialoc.Contrast(name, [tuple(map(own.format, both)) for own, both in zip(frames, WORDS[name], strict=True)])


def saved(folder):
    for part in (wired(), language.tokenizer()):
        part.save_pretrained(folder)
    return folder
