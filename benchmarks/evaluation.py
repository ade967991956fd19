"""Scores one small task with lm-evaluation-harness twice: through Tiller's API, and with its own back end.

Needs `pip install "lm-eval[api]"`.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import lm_eval

from benchmarks.harness import tiller
from benchmarks.workloads import SMALL, prose
from modules.hub.locating import locate


def _task(folder: Path, count: int) -> dict[str, object]:
    """Which of four endings is the sentence's own?"""
    rng = random.Random(0)
    sentences = [words for sentence in prose().split(". ") if 14 <= len(words := sentence.split()) <= 30][:count]
    rows = []
    for words in sentences:
        endings = [" ".join(each[-3:]) for each in (words, *rng.sample([s for s in sentences if s is not words], 3))]
        rows.append(json.dumps({"start": " ".join(words[:-3]), "endings": endings}))
    (folder / "task.jsonl").write_text("\n".join(rows))
    return {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "task.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--questions", type=int, default=40)
    flags = parser.parse_args()
    path, scores = locate(flags.model), []
    with tempfile.TemporaryDirectory() as folder, tiller("--model", flags.model, "--quantize", "none") as port:
        for back_end, arguments in (
            ("hf", f"pretrained={path},dtype=float32"),
            ("local-completions", f"model={path},base_url=http://127.0.0.1:{port}/v1/completions"),
        ):
            task = _task(Path(folder), flags.questions)
            outcome = lm_eval.simple_evaluate(back_end, arguments, tasks=[task], device="cpu", log_samples=True)
            result = outcome["results"]["endings"]
            print(f"{back_end:<18} accuracy {result['acc,none']:.3f}, by length {result['acc_norm,none']:.3f}")
            scores.append([score for sample in outcome["samples"]["endings"] for score, _ in sample["filtered_resps"]])
    print(f"Largest difference in a log-likelihood: {max(abs(a - b) for a, b in zip(*scores, strict=True)):.5f}")


if __name__ == "__main__":
    main()
