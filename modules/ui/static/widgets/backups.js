// The dialogs for backups, the full export and Tiller's automatic snapshots.

import { box, download, element, fill, KeyedList, pickFiles } from "../core/dom.js";
import { size } from "../core/format.js";
import { recall, remember } from "../core/journal.js";
import { RequestError } from "../core/server.js";
import { button } from "./buttons.js";
import { confirmed, dialog } from "./dialogs.js";
import { notify, quietly } from "./notices.js";

/** @typedef {import("../core/session.js").Session} Session */
/** @typedef {{name: string, kind: keyof typeof KINDS, time: number, size: number, contents: Record<string, number> | null}} Snapshot */

const KINDS = {
  daily: "Daily snapshot",
  "before-restore": "What a restore replaced",
  "last-good": "The last good one before damage",
  damaged: "A damaged database",
};
const RESTORE_WARNING =
  "It replaces all chats, notebooks, characters, lorebooks, settings, presets, dials and lists of bans. " +
  "What you have now is kept as a snapshot. Extensions and models stay as they are.";

/** @param {Snapshot} snapshot */
const dateOf = ({ time }) => new Date(1000 * time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

/** Describes a snapshot's contents, as in "2 chats, 1 notebook". @param {Snapshot} snapshot */
function contentsOf({ contents }) {
  if (!contents) return "Its contents cannot be read";
  const counts = Object.entries(contents).map(([kind, count]) => `${count} ${kind}${count === 1 ? "" : "s"}`);
  return counts.join(", ") || "No chats or notebooks";
}

/** Shows a dialog's running operation, and ignores new ones until it ends. */
class Progress {
  node = element("p", { class: "faint", role: "status" });
  #isBusy = false;

  /** @param {string} doing @param {() => Promise<unknown>} action */
  async during(doing, action) {
    if (this.#isBusy) return;
    this.#isBusy = true;
    fill(this.node, doing);
    try {
      await action();
    } finally {
      this.#isBusy = false;
      fill(this.node);
    }
  }
}

/** @param {Session} session */
export async function openBackups(session) {
  const [{ server }, progress] = [session, new Progress()];
  const rows = new KeyedList(element("ul", { class: "rows", tabindex: -1, "aria-label": "Snapshots" }));
  const about = element("p", { class: "faint" });
  const saveIfPossible = () => session.save().catch(() => {}); // Backups are most needed when saving fails.
  const save = (/** @type {string} */ path) =>
    progress.during("Preparing the file…", async () => {
      await saveIfPossible();
      const file = await server.fetchFile(path);
      const url = URL.createObjectURL(file);
      download(url, file.name);
      setTimeout(() => URL.revokeObjectURL(url), 600_000);
    });
  /** @param {string} question @param {() => Promise<unknown>} command */
  const restore = async (question, command) => {
    if (await confirmed(question, "Restore", RESTORE_WARNING))
      await progress.during("Restoring…", () => saveIfPossible().then(command));
  };
  const restoreFile = async () => {
    const [file] = await pickFiles(".zip", false);
    if (file) await restore(`Restore ${file.name}?`, () => server.ask("backup/restore_file", {}, file));
  };
  const row = (/** @type {Snapshot} */ snapshot) => {
    const [{ name, kind }, date] = [snapshot, dateOf(snapshot)];
    const back = () =>
      restore(`Go back to ${date}? ${contentsOf(snapshot)}.`, () => server.ask("backup/restore_snapshot", { name }));
    const discard = async () => {
      if (!(await confirmed(`Delete the snapshot of ${date}?`, "Delete snapshot", "This cannot be undone."))) return;
      await server.ask("backup/delete_snapshot", { name });
      await draw();
    };
    return element(
      "li",
      {},
      box(
        "grow",
        date,
        element(
          "small",
          {},
          `${KINDS[kind]}. ${contentsOf(snapshot)}; ${snapshot.size < 1e6 ? "under 1 MB" : size(snapshot.size)}`,
        ),
      ),
      kind !== "damaged" && button("Restore", back, { "aria-label": `Restore: ${KINDS[kind]}, ${date}` }),
      button("Delete", discard, { class: "plain", "aria-label": `Delete: ${KINDS[kind]}, ${date}` }),
    );
  };
  const draw = async () => {
    const { folder, snapshots, limits } = await server.ask("backup/listed");
    rows.draw(snapshots.map((/** @type {Snapshot} */ each) => [each.name, each, () => row(each)]));
    fill(
      about,
      `Tiller keeps one for each of the last ${limits.days} days on which you used it, within ${size(limits.size)}. `,
      `They lie with your data, in ${folder}, so keep a backup on another disk too.`,
    );
  };
  await draw();
  const content = box(
    "stack",
    element("p", { class: "faint" }, "A backup is one file with everything but your models."),
    box(
      "row wrap",
      button("Download a backup", () => save("backup/export"), { class: "primary" }),
      button("Restore a backup", restoreFile),
    ),
    element(
      "p",
      { class: "faint" },
      "An export has every chat, notebook, character and lorebook as a file that other apps can open.",
    ),
    box(
      "row",
      button("Export everything", () => save("everything/export")),
    ),
    progress.node,
    element("h3", {}, "Snapshots"),
    about,
    rows.parent,
  );
  dialog("Backups", content);
}

/**
 * Reloads the page after a restore, and offers a snapshot if the database was found damaged.
 * @param {Session} session
 */
export function watchBackups({ server, journal, retrySoon }) {
  server.on("restored", () => {
    remember("restored", true, false);
    location.reload();
  });
  if (recall("restored")) notify("Restored. What it replaced is kept as a snapshot, under Backups.");
  if (recall("restored") && recall("recovering")) {
    // The empty database rejected text typed for the damaged one. The restored snapshot can accept it, so it is resent.
    for (const note of journal.abandoned()) note.fail(new RequestError("It has not been sent yet.", 0));
    retrySoon();
  }
  for (const name of ["restored", "recovering"]) remember(name, false, false);
  /** @type {HTMLDialogElement | undefined} */
  let offer;
  const checkDamage = async () => {
    const { damage, snapshots } = await server.ask("backup/listed");
    if (!damage) offer?.close();
    else if (!offer?.open)
      offer = damageOffer(
        server,
        damage,
        snapshots.find((/** @type {Snapshot} */ each) => each.name === damage.snapshot),
      );
  };
  // A tab that stays open across a server restart must check for damage when it reconnects.
  let wasOffline = false;
  server.on("online offline", ({ topic }) => {
    if (topic === "online" && wasOffline) quietly(checkDamage);
    wasOffline = topic === "offline";
  });
  server.on("backup", () => offer?.open && quietly(checkDamage));
  quietly(checkDamage);
}

/** @param {Session["server"]} server @param {{problem: string, set_aside: string | null}} damage @param {Snapshot} [snapshot] */
function damageOffer(server, { problem, set_aside }, snapshot) {
  const progress = new Progress();
  const restore = () => {
    remember("recovering", true, false);
    return progress.during("Restoring…", () => server.ask("backup/restore_snapshot", { name: snapshot?.name }));
  };
  const dismiss = () => server.ask("backup/dismiss_damage");
  return dialog(
    "Your data could not be opened",
    box(
      "stack",
      element("p", {}, `Tiller could not use its database (${problem}), and has begun an empty one.`),
      set_aside && element("p", {}, `The old file is kept in ${set_aside}.`),
      element(
        "p",
        {},
        snapshot
          ? `The last good snapshot is of ${dateOf(snapshot)}. ${contentsOf(snapshot)}.`
          : "There is no snapshot. If you have a backup, restore it under Backups.",
      ),
      progress.node,
    ),
    box(
      "actions",
      button("Go on with the empty one", dismiss),
      snapshot && button("Restore the snapshot", restore, { class: "primary" }),
    ),
  );
}
