// The bar that chooses and manages presets, and switches between shared settings and a document's own.

import { box, download, element, labelled, pickFiles, setOptions } from "../core/dom.js";
import { isStale } from "../core/server.js";
import { menu } from "./buttons.js";
import { askText, confirmed } from "./dialogs.js";
import { attempt, notify } from "./notices.js";

const NONE = "Your own settings";

/**
 * @param {import("../core/session.js").Session} session
 * @param {import("../core/settings.js").Settings} settings
 * @param {() => string} ownLabel
 */
export function presetBar(session, settings, ownLabel) {
  const choose = async (/** @type {string} */ name) => {
    const [{ id }, isTuned] = [settings, settings.view.is_preset_changed || !settings.view.preset];
    const { warnings, before } = await settings.ask("choose_preset", { name });
    for (const warning of warnings) notify(warning);
    if (isTuned && Object.keys(before.fields).length) {
      notify(`${name} has replaced your own sampling.`, ["Undo", () => settings.ask("put_back", { id, ...before })]);
    }
  };
  let unanswered = 0;
  /**
   * Pauses redraws during an action, because a stale view would reset the control.
   * @param {() => Promise<unknown>} action
   */
  const fromControl = async (action) => {
    unanswered++;
    await attempt(action);
    unanswered--;
    draw();
  };
  const chosen = element("select", {
    onchange: () => chosen.value === NONE || fromControl(() => choose(chosen.value)),
  });
  const isOwn = element("input", { type: "checkbox", onchange: () => fromControl(setOwn) });
  const [ownText, changed] = [element("span"), element("small")];

  async function setOwn() {
    const wanted = isOwn.checked;
    if (wanted || (await confirmed("Go back to the shared settings?", "Use the shared ones", "Its own are dropped."))) {
      await settings.ask("set_own", { is_own: wanted });
    }
  }

  function save() {
    const withRules = element("input", { type: "checkbox" });
    const more = element("label", { class: "check" }, withRules, "With the length, dials, bans and other rules too");
    const value = settings.view.is_preset_own ? settings.view.preset : "";
    askText(
      { title: "Save as a preset", label: "Name of the preset", value, yes: "Save preset", more },
      async (name) => {
        const fields = { name, with_rules: withRules.checked };
        try {
          return await settings.ask("save_preset", fields);
        } catch (error) {
          if (!isStale(error)) throw error;
          return (
            (await confirmed(`Replace the preset “${name.trim()}”?`, "Replace")) &&
            settings.ask("save_preset", { ...fields, replaces: true })
          );
        }
      },
    );
  }

  const actions = menu("More about presets", () => {
    const { preset: name, is_preset_own, is_preset_changed } = settings.view;
    const texts = { title: "Rename preset", label: "Name of the preset", value: name, yes: "Save name" };
    const discard = async () =>
      (await confirmed(`Delete the preset “${name}”?`, "Delete")) &&
      session.server.ask("settings/delete_preset", { name });
    const importFiles = async () =>
      session.upload("settings/import_preset", await pickFiles(".yaml,.yml,.json"), { id: settings.id });
    const exportFile = async () =>
      download(URL.createObjectURL(new Blob([await settings.ask("export_preset")])), `${name ?? "preset"}.yaml`);
    return [
      ["Save as a preset", save],
      ["Back to the preset's values", () => choose(name), !is_preset_changed],
      [
        "Rename preset",
        () => askText(texts, (new_name) => session.server.ask("settings/rename_preset", { name, new_name })),
        !is_preset_own,
      ],
      ["Delete preset", discard, !is_preset_own],
      ["Import presets", importFiles],
      ["Export preset", exportFile],
    ];
  });

  function draw() {
    if (unanswered || !settings.view) return;
    const { presets, preset, is_own, is_preset_changed } = settings.view;
    const name = presets.find((/** @type {string} */ each) => each.toLowerCase() === preset?.toLowerCase());
    setOptions(chosen, name ? presets : [NONE, ...presets], name ?? NONE);
    changed.textContent = is_preset_changed ? "With your changes" : "";
    [isOwn.checked, isOwn.disabled, ownText.textContent] = [is_own, !settings.id, ownLabel()];
  }
  settings.addEventListener("view", draw);
  const field = labelled("Preset", chosen);
  field.firstElementChild?.after(changed);
  return box("presets", box("with-menu", field, actions), element("label", { class: "check" }, isOwn, ownText));
}
