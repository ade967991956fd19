"""Sends each token to its experts, and groups a batch's tokens by expert."""

import numpy as np

from modules.kernels.matmul import ROWS_AT_ONCE
from modules.kernels.tiles import QUANT_BLOCK
from modules.loaders.cpu.arguments import Scratch
from modules.loaders.cpu.operations import Operation
from modules.native import simd
from modules.native.compiler import no_alloc_kernel


@no_alloc_kernel
def choose_experts(scratch: Scratch, op: Operation, token: int) -> None:
    """Picks a token's top experts from the router's logits. Even NaN logits give valid expert numbers."""
    logits, chosen, shares = scratch.wide[token, : op.experts], scratch.choices[token], scratch.shares[token]
    top, everyone, total = logits[0], np.float32(0), np.float32(0)
    for logit in logits:
        top = max(top, logit)
    for expert in range(0 if op.normalises_shares else op.experts):
        everyone += np.exp(logits[expert] - top)
    for rank in range(len(chosen)):
        best = 0
        for expert in range(1, op.experts):
            best = expert if logits[expert] > logits[best] else best
        chosen[rank], shares[rank], logits[best] = best, np.exp(logits[best] - top), -np.inf
        total += shares[rank]
    for rank in range(len(chosen)):
        shares[rank] /= total if op.normalises_shares else everyone


@no_alloc_kernel
def group_by_expert(scratch: Scratch, op: Operation, start: int, end: int) -> None:
    """Gives each token's choice of an expert a row after `end`, and cuts each expert's rows into pieces of work."""
    counts, choices = scratch.expert_rows, scratch.choices
    for expert in range(op.experts):
        counts[expert] = 0
    for token in range(start, end):
        for rank in range(choices.shape[1]):
            counts[choices[token, rank]] += 1
    row, pieces = end, 0
    for expert in range(op.experts):
        for first in range(0, counts[expert], ROWS_AT_ONCE):
            piece = scratch.pieces[pieces]
            piece[0], piece[1], piece[2] = expert, row + first, min(ROWS_AT_ONCE, counts[expert] - first)
            pieces += 1
        counts[expert], row = row, row + counts[expert]
    scratch.piece_counts[op.layer] = pieces
    for token in range(start, end):
        for rank in range(choices.shape[1]):
            expert = choices[token, rank]
            choices[token, rank] = counts[expert]
            counts[expert] += 1


@no_alloc_kernel
def copy_to_experts(scratch: Scratch, op: Operation, token: int) -> None:
    """Copies a token's inputs to its experts' rows, in the forms that the experts' matrices take."""
    width, floats, quants = op.width, scratch.floats, scratch.quants.view(np.int64)
    for row in scratch.choices[token]:
        for start in range(0, width if op.takes_floats else 0, QUANT_BLOCK):
            simd.store(floats[row], start, simd.load(floats[token], start))
        source, target = quants[token], quants[row]
        for word in range(width * 3 // 16):
            target[word] = source[word]


@no_alloc_kernel
def mix_experts(scratch: Scratch, op: Operation, token: int) -> None:
    """Sums a token's weighted expert outputs in the order of their ranks, which does not depend on the batch."""
    for start in range(0, op.width, QUANT_BLOCK):
        total = simd.splat(0.0)
        for rank in range(scratch.choices.shape[1]):
            total = total + simd.load(scratch.delta[scratch.choices[token, rank]], start) * scratch.shares[token, rank]
        simd.store(scratch.delta[token], start, total)
