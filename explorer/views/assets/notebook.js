// A frame that draws has its own headline, and takes the height that it asks for and the notebook's colours.
window.explorerFrames ??= (event) => {
  for (const frame of document.querySelectorAll(".explorer-frame")) {
    if (frame.contentWindow !== event.source || !event.data.height) continue;
    frame.style.height = `${event.data.height}px`;
    frame.parentElement.classList.add("explorer-drawn");
    event.source.postMessage({ ink: getComputedStyle(frame.parentElement).color }, "*");
  }
};
window.addEventListener("message", window.explorerFrames);
