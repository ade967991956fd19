// A file or an image that goes with a message.

import { element } from "../core/dom.js";
import { address } from "../core/server.js";

/** @typedef {{name: string, image: string}} Attachment */

/** @param {Attachment} attachment */
export function picture({ name, image }) {
  return element("img", { class: "attached", src: address("chat/image", { digest: image }), alt: name });
}

/** As it stands in a message. @param {Attachment} attachment */
export function shown(attachment) {
  if (!attachment.image) return element("span", { class: "chip" }, attachment.name);
  const img = picture(attachment);
  return element("a", { href: img.src, target: "_blank", title: "Open at full size" }, img);
}
