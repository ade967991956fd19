// The parts of CodeMirror that the page uses. They are bundled into static/vendor/codemirror.js, which git ignores.

export * from "@codemirror/commands";
export * from "@codemirror/search";
export * from "@codemirror/state";
export * from "@codemirror/view";
