// A splice replaces one range of a text. These functions compute, apply and merge splices.

import { ChangeSet } from "../vendor/codemirror.js";

const ANY_LENGTH = 2 ** 29; // Mapping one change over another needs only a length that holds them both.

/** @typedef {{start: number, removed: number, text: string}} Splice */

/** @param {string} text @param {Splice} splice */
const applySplice = (text, { start, removed, text: added }) =>
  text.slice(0, start) + added + text.slice(start + removed);

/**
 * Returns the splice that turns `old` into `now`, without splitting a surrogate pair.
 * @param {string} old
 * @param {string} now
 * @returns {Splice}
 */
function difference(old, now) {
  const isSecondHalf = (/** @type {number} */ at) => (now.charCodeAt(at) & 0xfc00) === 0xdc00;
  let [start, end] = [0, 0];
  while (end < Math.min(old.length, now.length) && old.at(-1 - end) === now.at(-1 - end)) end++;
  if (end && isSecondHalf(now.length - end)) end--;
  while (start < Math.min(old.length, now.length) - end && old[start] === now[start]) start++;
  if (start && isSecondHalf(start)) start--;
  return { start, removed: old.length - start - end, text: now.slice(start, now.length - end) };
}

/**
 * Returns the passages that edits insert, without needing the text around them.
 * @param {(Splice & {more?: Splice[]})[]} edits
 */
export function insertedTexts(edits) {
  const splices = edits.flatMap((edit) => [edit, ...(edit.more ?? [])]);
  const unknown = "\0".repeat(splices.reduce((most, { start, removed }) => Math.max(most, start + removed), 0));
  return splices.reduce(applySplice, unknown).match(/[^\0]+/g) ?? [];
}

/** Returns where a position lies after a splice. @param {number} place @param {Splice} splice */
function mapPosition(place, { start, removed, text }) {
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

/** Converts splices that all count from the same text to CodeMirror's form. @param {Splice[]} splices */
export const toChanges = (splices, length = ANY_LENGTH) =>
  ChangeSet.of(
    splices.map(({ start, removed, text }) => ({ from: start, to: start + removed, insert: text })).reverse(),
    length,
  );

/** Returns the splices of a change, last first, so that they can also be applied in turn. @param {ChangeSet} changes */
export function splicesOf(changes) {
  /** @type {Splice[]} */
  const splices = [];
  changes.iterChanges((start, end, _, __, text) => splices.push({ start, removed: end - start, text: String(text) }));
  return splices.reverse();
}

/**
 * Transforms two concurrent changes so that each applies after the other (operational transformation).
 * Both orders give the same text, which keeps everything that either change inserted.
 * @param {Splice[]} mine @param {Splice[]} theirs
 */
export function transform(mine, theirs) {
  const [my, their] = [toChanges(mine), toChanges(theirs)];
  return [splicesOf(my.map(their)), splicesOf(their.map(my, true))];
}
