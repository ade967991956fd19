// A splice replaces one range of a text. These functions compute, apply and merge splices.

/** @typedef {{start: number, removed: number, text: string}} Splice */

/** @param {string} text @param {Splice} splice */
export const applySplice = (text, { start, removed, text: added }) =>
  text.slice(0, start) + added + text.slice(start + removed);

/**
 * Returns the splice that turns `old` into `now`, without splitting a surrogate pair.
 * @param {string} old
 * @param {string} now
 * @param {number} cursor The change ends here in the new text, if known. Typing "a" into "aa" is otherwise ambiguous.
 * @returns {Splice}
 */
export function difference(old, now, cursor = 0) {
  const isSecondHalf = (/** @type {number} */ at) => (now.charCodeAt(at) & 0xfc00) === 0xdc00;
  let [start, end] = [0, 0];
  while (end < Math.min(old.length, now.length - cursor) && old.at(-1 - end) === now.at(-1 - end)) end++;
  if (end && isSecondHalf(now.length - end)) end--;
  while (start < Math.min(old.length, now.length) - end && old[start] === now[start]) start++;
  if (start && isSecondHalf(start)) start--;
  return { start, removed: old.length - start - end, text: now.slice(start, now.length - end) };
}

/** Returns the passages that splices insert, without needing the text around them. @param {Splice[]} splices */
export function insertedTexts(splices) {
  const unknown = "\0".repeat(splices.reduce((most, { start, removed }) => Math.max(most, start + removed), 0));
  return splices.reduce(applySplice, unknown).match(/[^\0]+/g) ?? [];
}

/** Returns where a position lies after a splice. @param {number} place @param {Splice} splice */
export function mapPosition(place, { start, removed, text }) {
  if (place < start) return place;
  return Math.max(place, start + removed) - removed + text.length;
}

/**
 * Maps a cursor from the old text to the new one. A cursor inside the changed range moves to the end of a word.
 * @param {string} now
 * @param {string} old
 * @param {number} place
 */
export function mapCursor(now, old, place) {
  if (place === old.length) return now.length;
  const splice = difference(old, now);
  if (place <= splice.start) return place;
  const after = mapPosition(place, splice);
  return place > splice.start + splice.removed ? after : after + now.slice(after).search(/\s|$/);
}

/**
 * Transforms two concurrent splices so that each applies after the other (operational transformation).
 * Both orders give the same text, which keeps everything that either splice inserted.
 * @template {Splice} Own
 * @param {Own} mine
 * @param {Splice} theirs
 * @returns {[Own, Splice]}
 */
export function transform(mine, theirs) {
  const [myEnd, theirEnd] = [mine.start + mine.removed, theirs.start + theirs.removed];
  const shifted = (/** @type {Splice} */ one, /** @type {Splice} */ over) =>
    one.start - over.removed + over.text.length;
  if (theirEnd <= mine.start) return [{ ...mine, start: shifted(mine, theirs) }, theirs];
  if (myEnd <= theirs.start) return [mine, { ...theirs, start: shifted(theirs, mine) }];
  const [start, end] = [Math.min(mine.start, theirs.start), Math.max(myEnd, theirEnd)];
  const over = (/** @type {Splice} */ first) => ({
    start,
    removed: end - start - first.removed + first.text.length,
    text: theirs.text + mine.text,
  });
  return [{ ...mine, ...over(theirs) }, over(mine)];
}
