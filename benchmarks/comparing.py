"""Compares sides in turns."""

import statistics
from collections.abc import Callable, Mapping


def in_turns(sides: Mapping[str, Callable[[int], float]], rounds: int) -> dict[str, list[float]]:
    """Each side gets the round's number. The order rotates, so that drift hits all alike."""
    results: dict[str, list[float]] = {name: [] for name in sides}
    names = list(sides)
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(sides[name](number))
    return results


def compare(title: str, sides: Mapping[str, Callable[[int], float]], rounds: int, unit: str = "tokens/s") -> None:
    show(title, in_turns(sides, rounds), unit)


def show(title: str, results: Mapping[str, list[float]], unit: str) -> None:
    """Prints each side's median, and the median and range of its ratio to the first side, round by round."""
    baseline = next(iter(results.values()))
    print(title)
    for name, values in results.items():
        ratios = [value / base for value, base in zip(values, baseline, strict=True)]
        spread = f"{statistics.median(ratios):7.3f}x  ({min(ratios):.2f} to {max(ratios):.2f})"
        print(
            f"  {name:<34}{statistics.median(values):11.1f} {unit}  {'' if values is baseline else spread}", flush=True
        )
