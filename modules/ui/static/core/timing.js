// Keeps work from piling up.

/**
 * Runs one call at a time, and afterwards only one for all that came meanwhile.
 * @param {() => Promise<unknown>} action
 * @returns {() => Promise<void>} ends when a run that began after the call has ended
 */
export function latestOnly(action) {
  /** @type {Promise<unknown>} */
  let running = Promise.resolve();
  /** @type {Promise<void> | null} */
  let next = null;
  return () => {
    next ??= running.then(async () => {
      next = null;
      await action();
    });
    running = next.catch(() => {});
    return next;
  };
}

/** Runs it that long after the first call, however many follow. @param {() => unknown} action @param {number} milliseconds */
export function soon(action, milliseconds) {
  let isDue = false;
  return () => {
    if (isDue) return;
    isDue = true;
    setTimeout(() => {
      isDue = false;
      action();
    }, milliseconds);
  };
}

/** `crypto.randomUUID` needs HTTPS. */
export const randomId = () => Math.random().toString(36).slice(2);

/** Runs it once the calls have stopped for that long. @param {() => unknown} action @param {number} milliseconds */
export function afterPause(action, milliseconds) {
  let timer = 0;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, milliseconds);
  };
}
