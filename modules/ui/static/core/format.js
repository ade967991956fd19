// Formats numbers, sizes and tokens for display.

/** @param {string} token */
export const visible = (token) => token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");

/** @param {number} share */
export const percent = (share) => (share > 0 && share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);

/** Returns a token's background style, which is stronger for a less likely token. @param {number} probability */
export const tint = (probability) =>
  `background: hsl(${Math.round(20 + 25 * probability)} 90% 55% / ${(0.34 * (1 - probability) ** 2 + 0.02).toFixed(2)})`;

/** @param {number} number */
export const count = (number) => number.toLocaleString("en");

/** @param {number} bytes */
export const size = (bytes) => (bytes < 1e9 ? `${Math.round(bytes / 1e6)} MB` : `${(bytes / 1e9).toFixed(1)} GB`);

/** Returns the last part of a model's path or repository name. @param {string} name */
export const shortName = (name) => name.split(/[/\\]/).at(-1) ?? name;
