// Helpers that limit how often a function runs.

/**
 * Wraps `action` so that one run happens at a time. All calls made during a run share a single next run.
 * @param {() => Promise<unknown>} action
 * @returns {() => Promise<void>} Its promise settles when a run that began after the call has ended.
 */
export function coalesce(action) {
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

/**
 * Runs `action` a fixed time after the first call, and ignores further calls until then.
 * @param {() => unknown} action @param {number} milliseconds
 */
export function throttle(action, milliseconds) {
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

/** Returns a random id without `crypto.randomUUID`, which needs HTTPS. */
export const randomId = () => Math.random().toString(36).slice(2);

/**
 * Runs `action` once there have been no calls for the given time.
 * @param {() => unknown} action @param {number} milliseconds
 */
export function debounce(action, milliseconds) {
  let timer = 0;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, milliseconds);
  };
}
