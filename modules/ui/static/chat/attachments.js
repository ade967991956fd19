// Draws a file or an image that is attached to a message.

import { element } from "../core/dom.js";
import { address } from "../core/server.js";

/** @typedef {{name: string, image: string}} Attachment */

/** @param {Attachment} attachment */
export function attachmentView({ name, image }) {
  if (!image) return element("span", { class: "chip" }, name);
  const src = address("chat/image", { digest: image });
  const picture = element("img", { class: "attached", src, alt: name });
  return element("a", { href: src, target: "_blank", title: "Open at full size" }, picture);
}
