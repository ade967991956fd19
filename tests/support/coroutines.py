"""Runs a coroutine in a test."""

import asyncio
from concurrent.futures import ThreadPoolExecutor


def run_coroutine(coroutine):
    """Playwright keeps a loop running in the main thread, so `asyncio.run` fails there after any test of the page."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()
