// What the widget does where the kernel can't: after a reload of the page, and when nothing answers.

const PATIENCE = 2000; // milliseconds

/** A reloaded page drops the kernel's updates to earlier outputs. JupyterLab and Notebook 7 let us write them here. */
function keepSnapshot(model) {
  const write = () => {
    const { data, metadata } = model.get("snapshot");
    for (const { outputs } of model.widget_manager?.context?.model?.cells ?? []) {
      for (let i = 0; i < (outputs?.length ?? 0); i++) {
        const output = outputs.get(i);
        if (output.metadata.explorer === metadata.explorer && output.data["text/html"] !== data["text/html"]) {
          outputs.set(i, { output_type: "display_data", data, metadata });
        }
      }
    }
  };
  model.on("change:snapshot", write);
  write();
}

/** Returns a function to call when the user asks for something. `root` is marked until the kernel answers. */
function watchKernel(model, root) {
  let timer;
  model.on("msg:custom", () => {
    timer = clearTimeout(timer);
    root.classList.remove("explorer-unanswered");
  });
  return () => {
    timer ??= setTimeout(() => root.classList.add("explorer-unanswered"), PATIENCE);
    model.send({ action: "ping", value: null });
  };
}
