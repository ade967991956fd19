"""The stages as plainly as they can be written: 64-bit, sorted, rescanning."""

import numpy as np


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def entropy(p):
    return -(p[p > 0] * np.log(p[p > 0])).sum()


def keep(logits, mask):
    result = np.where(mask, logits, -np.inf)
    return result if np.isfinite(result).any() else logits


def fewest(logits, order, mass):
    count = np.searchsorted(np.cumsum(softmax(logits)[order]), mass) + 1
    return keep(logits, np.isin(np.arange(len(logits)), order[:count]))


def repetition(logits, tokens, penalty):
    seen = np.isin(np.arange(len(logits)), tokens)
    return np.where(seen, np.where(logits > 0, logits / penalty, logits * penalty), logits)


def dry(logits, tokens, s, breakers):
    window = s.repetition_penalty_range if s.dry_penalty_last_n is None else s.dry_penalty_last_n
    tokens = tokens[-window:] if window > 0 else tokens
    longest = {}
    for place in range(1, len(tokens)):
        length = 0
        while (
            length < place and tokens[place - 1 - length] == tokens[-1 - length] and tokens[-1 - length] not in breakers
        ):
            length += 1
        longest[tokens[place]] = max(longest.get(tokens[place], 0), length)
    logits = logits.copy()
    for token, length in longest.items():
        if length >= s.dry_allowed_length and token not in breakers:
            logits[token] -= s.dry_multiplier * s.dry_base ** (length - s.dry_allowed_length)
    return logits


def tail_free(logits, mass):
    order = np.argsort(-logits, kind="stable")
    curvature = np.abs(np.diff(softmax(logits)[order], 2))
    goes = np.concatenate([[False], np.cumsum(curvature / curvature.sum()) > mass, [True]])
    return keep(logits, np.isin(np.arange(len(logits)), order[~goes]))


def xtc(logits, threshold, protected):
    p = softmax(logits)
    removed = sorted(np.flatnonzero(p >= threshold), key=lambda token: -p[token])[:-1]
    return logits if set(removed) & protected else keep(logits, ~np.isin(np.arange(len(logits)), removed))


def stage(name, x, s, prompt, reply):
    tokens, p, ids, top = prompt + reply, softmax(x), np.arange(len(x)), x.max()
    counted = tokens if s.penalize_prompt else reply
    counted = counted[-s.repetition_penalty_range :] if s.repetition_penalty_range > 0 else counted
    in_play, gap, n = np.isfinite(x), np.where(np.isfinite(x), x - top, 0), s.no_repeat_ngram_size
    eta, doubt = s.eta_cutoff * 1e-4, entropy(p) / np.log(max(in_play.sum(), 2))
    curve = s.smoothing_curve
    return {
        "repetition_penalty": lambda: repetition(x, counted, s.repetition_penalty),
        "presence_penalty": lambda: x - s.presence_penalty * np.isin(ids, counted),
        "frequency_penalty": lambda: x - s.frequency_penalty * np.bincount(counted, minlength=len(x)),
        "dry": lambda: dry(x, tokens, s, {1, 2}),
        "top_n_sigma": lambda: keep(x, x >= top - s.top_n_sigma * x[in_play].std(ddof=1)) if in_play.sum() > 1 else x,
        "temperature": lambda: x if s.dynamic_temperature else x / s.temperature,
        "dynamic_temperature": lambda: (
            x / (s.dynatemp_low + (s.dynatemp_high - s.dynatemp_low) * doubt**s.dynatemp_exponent)
        ),
        "quadratic_sampling": lambda: keep(
            top + s.smoothing_factor * gap**2 * (gap * (curve - 1) - 3 + curve) / 2, in_play
        ),
        "top_k": lambda: keep(x, x >= np.sort(x)[-s.top_k]),
        "top_p": lambda: fewest(x, np.argsort(-x, kind="stable"), s.top_p),
        "typical_p": lambda: fewest(
            x, np.argsort(np.abs(-np.log(p + 1e-300) - entropy(p)), kind="stable"), s.typical_p
        ),
        "epsilon_cutoff": lambda: keep(x, (p >= s.epsilon_cutoff * 1e-4) | (x == top)),
        "eta_cutoff": lambda: keep(x, (p >= min(eta, np.sqrt(eta) * np.exp(-entropy(p)))) | (x == top)),
        "tfs": lambda: tail_free(x, s.tfs),
        "top_a": lambda: keep(x, p >= s.top_a * p.max() ** 2),
        "min_p": lambda: keep(x, p >= s.min_p * p.max()),
        "xtc": lambda: xtc(x, s.xtc_threshold, {0, 1}),
        "encoder_repetition_penalty": lambda: repetition(x, prompt, 1 / s.encoder_repetition_penalty),
        "no_repeat_ngram": lambda: keep(
            x,
            ~np.isin(
                ids,
                [
                    tokens[i + n - 1]
                    for i in range(len(tokens) - n + 1)
                    if tokens[i : i + n - 1] == tokens[len(tokens) - n + 1 :]
                ],
            ),
        ),
    }[name]()


def probabilities(logits, settings, stage_names, prompt, reply):
    logits = logits.astype(np.float64)
    for name in stage_names:
        logits = stage(name, logits, settings, prompt, reply)
    return softmax(logits)
